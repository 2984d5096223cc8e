// The inputs of a 16-bit model as int16, of which x86 multiplies twice as many at a time as of floats.
//
// Neighbouring columns share a unit, a power of two that leaves the largest of them 15 bits. A bfloat16 has 8,
// so it is exact unless it is under 1/128 of that one, and is then off by at most 2^-15 of that one.
#pragma once

#include <memory>
#include <numeric>

#include "formats.h"
#include "weight.h"

namespace quantized {

// Sizes as integers, which order as they do, with a NaN above all.
INLINE Ints LargerSize(Ints size, Floats x) {
  const Ints other = (Ints)x & 0x7fffffff;
  return other > size ? other : size;
}

INLINE int32_t LargestLane(Ints size) {
  UNROLLED for (int width = kLanes; width > 1; width /= 2) {
    size = LargerSize((Ints)Alternate<0>((Floats)size, (Floats)size), Alternate<1>((Floats)size, (Floats)size));
  }
  return size[0];
}

// NaN if the size is not finite, which an int16 could not say.
INLINE Floats UnitFor(Ints size) {
  const Floats unit = Max((Floats)(size & 0x7f800000) * 0x1p-14f, Splat(0x1p-120f));
  return size < 0x7f800000 ? unit : Splat(NAN);
}

INLINE Floats ToPair(Floats low, Floats high, Floats inverse_unit) {
  auto round = [&](Floats x) {
    x *= inverse_unit;
    return (Bits)((x < 32767 ? x : Splat(32767)) + 0x1.8p23f);  // the sum has the integer in its low bits
  };
  return (Floats)((round(low) & 0xffff) | round(high) << 16);
}

// A token's pairs in the order in which `Pair` takes them from a row, with a unit for each span of columns.
template <int kPerWord>
class PairedInputs {
 public:
  static constexpr int kMaxSpan = 128;  // columns, so that int32 holds any sum

  // A span lies within one group. Short ones are not worth it.
  static int64_t SpanWords(const Weight& weight) {
    const int64_t words = std::gcd<int64_t>(kMaxSpan / kPerWord, weight.num_groups > 1 ? weight.group_words : 0);
    return words * kPerWord < 32 ? 0 : words;
  }

  PairedInputs(const Weight& weight, int64_t num_tokens)
      : span_words(SpanWords(weight)),
        num_spans(CeilDiv(weight.row_words, span_words)),
        stride(num_spans * span_words * kPerWord / 2),
        pairs(new float[num_tokens * stride]),
        units(new float[num_tokens * num_spans]),
        depth_(weight.row_words * kPerWord) {}

  void Set(int64_t token, const float* x) const {
    const int64_t span = span_words * kPerWord;
    const float* end = x + depth_;
    auto load = [&](const float* from) { return from < end ? LoadBefore(from, end) : Floats{}; };
    float* to = &pairs[token * stride];
    for (int64_t index = 0; index < num_spans; ++index, x += span) {
      Ints size = {};
      for (int64_t i = 0; i < span; i += kLanes) size = LargerSize(size, load(x + i));
      const float unit = units[token * num_spans + index] = UnitFor(Ints{} + LargestLane(size))[0];
      for (int64_t i = 0; i < span; i += 2 * kLanes, to += kLanes) {
        const Floats a = load(x + i), b = load(x + i + kLanes);
        constexpr int kHalf = kPerWord / 2;
        Store(to, ToPair(Alternate<0, kHalf>(a, b), Alternate<1, kHalf>(a, b), Splat(1 / unit)));
      }
    }
  }

  const int64_t span_words, num_spans, stride;
  const std::unique_ptr<float[]> pairs, units;  // [tokens, stride] and [tokens, num_spans]

 private:
  const int64_t depth_;
};

}  // namespace quantized
