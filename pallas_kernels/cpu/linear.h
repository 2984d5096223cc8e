// out[token, row] is the dot product of x[token] and weight[row]. Both are read where they lie, unpacked.
#pragma once

#include <algorithm>

#include "vectors.h"

template <typename Weight>
struct Linear {
  static constexpr int kTileRows = 4, kTileTokens = kRegisters == 32 ? 6 : 3;  // a tile fills the registers
  static constexpr int kTaskRows = 16;  // they stay in cache while all tokens pass

  const float* x;        // [num_tokens, depth], where depth is whole vectors
  const Weight* weight;  // [num_rows, depth], where num_rows is whole tiles
  float* out;            // [num_tokens, num_rows]
  int64_t num_tokens, num_rows, depth;

  int64_t num_tasks() const { return (num_rows + kTaskRows - 1) / kTaskRows; }

  void operator()(int64_t task) const {
    const int64_t first = task * kTaskRows, end = std::min(first + kTaskRows, num_rows);
    if (num_tokens == 1) return OneToken(first, end);
    // The next rows are prefetched evenly over all passes, so that memory and arithmetic work at once.
    const int64_t num_passes = (num_tokens + kTileTokens - 1) / kTileTokens;
    Prefetcher ahead{
        reinterpret_cast<uintptr_t>(weight + (num_passes == 1 ? first + kTileRows : end) * depth),
        (kTileRows * kLanes * sizeof(Weight) + num_passes - 1) / num_passes};
    for (int64_t token = 0; token < num_tokens; token += kTileTokens) {
      for (int64_t row = first; row < end; row += kTileRows) Tile<kTileTokens>(token, row, ahead);
    }
  }

 private:
  // Memory is the limit here, and serves one stream faster than a tile's four.
  void OneToken(int64_t first, int64_t end) const {
    constexpr int kBytesAhead = 8192;
    for (int64_t row = first; row < end; ++row) {
      const Weight* ws = weight + row * depth;
      Floats sum = {};
      for (int64_t i = 0; i < depth; i += kLanes) {
        Prefetch(reinterpret_cast<uintptr_t>(ws + i) + kBytesAhead);
        sum = InRegister(sum + Load(x + i) * Load(ws + i));  // or GCC may round it unlike a tile's
      }
      out[row] = SumEach<1>(&sum)[0];
    }
  }

  template <int kTokens>
  INLINE void Tile(int64_t token, int64_t row, Prefetcher& ahead) const {
    if constexpr (kTokens > 1) {
      if (num_tokens - token < kTokens) return Tile<kTokens - 1>(token, row, ahead);
    }
    Floats sums[kTokens * kTileRows] = {};
    const float* xs = x + token * depth;
    const Weight* ws = weight + row * depth;
    for (int64_t i = 0; i < depth; i += kLanes) {
      ahead.Advance();
      Floats inputs[kTokens];
      UNROLLED for (int t = 0; t < kTokens; ++t) inputs[t] = InRegister(Load(xs + t * depth + i));
      UNROLLED for (int r = 0; r < kTileRows; ++r) {
        const Floats weights = InRegister(Load(ws + r * depth + i));
        UNROLLED for (int t = 0; t < kTokens; ++t) sums[t * kTileRows + r] += inputs[t] * weights;
      }
    }
    StoreSums<kTokens>(sums, out + token * num_rows + row);
  }

  template <int kTokens>
  INLINE void StoreSums(const Floats* sums, float* to) const {
    constexpr int kNow = std::min(kTokens, kLanes / kTileRows);  // the tokens whose sums fit in one vector
    float totals[kLanes];
    Store(totals, SumEach<kNow * kTileRows>(sums));
    UNROLLED for (int t = 0; t < kNow; ++t) {
      std::memcpy(to + t * num_rows, totals + t * kTileRows, kTileRows * sizeof(float));
    }
    if constexpr (kTokens > kNow) StoreSums<kTokens - kNow>(sums + kLanes, to + kNow * num_rows);
  }
};
