// A QuantizedWeight where it lies, and how its scales become floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "../vectors.h"

namespace quantized {

enum class E8M0 : uint8_t {};

INLINE Floats Load(const E8M0* from) {
  const Ints exponents = Widen(from);
  return exponents == 255 ? Splat(NAN) : (Floats)((Bits)exponents << 23);
}
using ::Load;

// A vector's worth of elements, of which those from `end` on are not read.
template <typename T>
INLINE Floats LoadBefore(const T* from, const T* end) {
  if (__builtin_expect(end - from >= kLanes, 1)) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, (end - from) * sizeof(T));
  return Load(padded);
}

// Converts elements `first` to `end` of an array of `size`, and may write up to a vector more.
using Converter = void (*)(const void* array, int64_t size, int64_t first, int64_t end, float* to);

template <typename T>
void Convert(const void* array, int64_t size, int64_t first, int64_t end, float* to) {
  const T* from = static_cast<const T*>(array);
  for (int64_t i = first; i < end; i += kLanes, to += kLanes) {
    // For the next task, whose last vector reaches into a further line.
    Prefetch(reinterpret_cast<uintptr_t>(from + end + (i - first)) + 2 * kCacheLine);
    Store(to, LoadBefore(from + i, from + size));
  }
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Weight {
  const float* words;         // [num_experts, num_rows, row_words]; floats only in name
  const void* scales;         // [num_experts, ceil(num_rows / group_rows), num_groups]
  const int8_t* zero_points;  // like the scales, or null
  Converter convert_scales;
  int64_t num_experts, num_rows, row_words, group_rows, group_words, num_groups;

  const float* Row(int64_t expert, int64_t row) const { return words + (expert * num_rows + row) * row_words; }
};

// The scales and zero points of the rows that one task multiplies, as floats.
class Factors {
 public:
  // The memory is the calling thread's, and serves one task at a time.
  Factors(const Weight& weight, int64_t expert, int max_rows) : weight_(weight) {
    thread_local std::vector<float> memory;
    const size_t size = max_rows * weight.num_groups + kLanes;
    if (memory.size() < 2 * size) memory.resize(2 * size);
    next_ = memory.data();
    to_zero_points = size;
    per_expert_ = CeilDiv(weight.num_rows, weight.group_rows) * weight.num_groups;
    start_ = expert * per_expert_;
  }

  // Sets scales[i] to those of row `first + i`. A row past the last stands for the last.
  void Add(int64_t first, int count, const float** scales) {
    const Weight& w = weight_;
    auto offset_of = [&](int64_t row) {
      row = std::min(row, w.num_rows - 1);
      return start_ + (w.group_rows == 1 ? row : row / w.group_rows) * w.num_groups;
    };
    const int64_t begin = offset_of(first), end = offset_of(first + count - 1) + w.num_groups;
    const int64_t size = w.num_experts * per_expert_;
    w.convert_scales(w.scales, size, begin, end, next_);
    if (w.zero_points) Convert<int8_t>(w.zero_points, size, begin, end, next_ + to_zero_points);
    for (int i = 0; i < count; ++i) scales[i] = next_ + (offset_of(first + i) - begin);
    next_ += end - begin;
  }

  int64_t to_zero_points;  // from a scale to its zero point

 private:
  const Weight& weight_;
  float* next_;
  int64_t per_expert_, start_;
};

// Consecutive tokens and the expert that they meet. A dense weight is expert 0.
struct Run {
  int64_t expert, first_token, num_tokens;
};

constexpr int kTaskRows = 3 * kLanes;

}  // namespace quantized
