// Causal attention over pages in the xla backend's layout, with an online softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

// e4m3 as attention/quantize.py writes it, with no subnormal and no NaN.
enum class CachedFloat8 : int8_t {};

INLINE Floats Load(const CachedFloat8* from) {
  return (Floats)((Bits)Widen(from) << 20 & 0x87f00000) * 0x1p120f;
}

struct AttentionProblem {
  const float* q;                    // [tokens, num_heads, head_dim], scaled; head_dim is whole vectors
  const float* sinks;                // [num_heads], -infinity for none
  const void *k, *v;                 // [num_pages, num_kv_heads * page_size, head_dim]; one array in a latent
  const float *k_scales, *v_scales;  // [num_pages, num_kv_heads * page_size], for an 8-bit cache
  const int32_t* page_table;         // [seqs, max_pages]
  float* out;                        // [tokens, num_heads, value_dim], which is whole vectors too
  int64_t num_heads, num_kv_heads, head_dim, value_dim, num_pages, page_size, max_pages, sliding_window;
  float soft_cap;  // 0 for none

  // The first highest score, if there is no sink: finite, so that no infinities are subtracted.
  static constexpr float kLowest = -1e30f;

  int64_t FirstVisible(int64_t position) const { return std::max<int64_t>(position - sliding_window + 1, 0); }

  // The row of the cache that holds this position.
  INLINE int64_t Slot(int64_t seq, int64_t kv_head, int64_t position) const {
    const int64_t page = page_table[seq * max_pages + (position >> __builtin_ctzll(page_size))];
    const int64_t head = std::clamp<int64_t>(page, 0, num_pages - 1) * num_kv_heads + kv_head;
    return head * page_size + (position & (page_size - 1));
  }

  __attribute__((noinline)) Floats SoftCapped(Floats scores) const {
    for (int lane = 0; lane < kLanes; ++lane) scores[lane] = soft_cap * std::tanh(scores[lane] / soft_cap);
    return scores;
  }
};

// Consecutive new tokens of one sequence. They share one pass over its keys.
struct Tile {
  static constexpr int kMaxTokens = 16;
  int64_t seq, first_token, first_position, num_tokens;
};

// Nobody has checked the batch's values. Wrong ones give a wrong answer, but stay inside the arrays.
inline std::vector<Tile> CutIntoTiles(const int32_t* kv_lens, const int32_t* query_starts, int64_t num_seqs,
                                      int64_t num_tokens, int64_t max_kv_len) {
  std::vector<Tile> tiles;
  for (int64_t seq = 0, start = 0, end; seq < num_seqs; ++seq, start = end) {
    end = std::clamp<int64_t>(query_starts[seq + 1], start, num_tokens);
    const int64_t kv_len = std::min<int64_t>(kv_lens[seq], max_kv_len);
    for (int64_t token = std::max(start, end - kv_len); token < end; token += Tile::kMaxTokens) {
      tiles.push_back({seq, token, kv_len - (end - token), std::min<int64_t>(end - token, Tile::kMaxTokens)});
    }
  }
  return tiles;
}

// Attends one tile with all query heads of one KV head.
template <typename Stored>
class TileAttention : AttentionProblem {
 public:
  TileAttention(const AttentionProblem& problem, const Tile& tile, int64_t kv_head)
      : AttentionProblem(problem), tile_(tile), kv_head_(kv_head) {}

  void Run() {
    const int64_t group = num_heads / num_kv_heads, end = tile_.first_position + tile_.num_tokens;
    std::vector<Row> rows;
    rows.reserve(tile_.num_tokens * group);
    for (int64_t token = 0; token < tile_.num_tokens; ++token) {
      for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head) {
        const int64_t index = (tile_.first_token + token) * num_heads + head;
        const float top = std::max(sinks[head], kLowest), total = top != kLowest;  // a sink is a first key
        rows.push_back({q + index * head_dim, out + index * value_dim, tile_.first_position + token, top, Floats{total}});
      }
    }
    // Blocks start at fixed positions, so that a token's result does not depend on its tile.
    for (int64_t start = FirstVisible(tile_.first_position) / kBlock * kBlock; start < end; start += kBlock) {
      FindSlots(start, end);
      for (Row& row : rows) {
        const int64_t first = std::max<int64_t>(FirstVisible(row.position) - start, 0);
        const int64_t last = std::min<int64_t>(row.position - start, kBlock - 1);
        if (first <= last) AttendBlock(row, first, last + 1);
      }
    }
    for (const Row& row : rows) {
      const float total = SumEach<1>(&row.totals)[0];
      for (int64_t i = 0; i < value_dim; i += kLanes) Store(row.out + i, Load(row.out + i) / total);
    }
  }

 private:
  static constexpr int kBlock = 64;  // keys, which stay in the first-level cache for all rows
  static constexpr bool kHasScales = sizeof(Stored) == 1;

  struct Row {
    const float* query;
    float* out;  // the weighted sum of V so far, which starts as zeros
    int64_t position;
    float top;      // the highest score so far
    Floats totals;  // of the weights, by lane
  };

  void FindSlots(int64_t start, int64_t end) {
    for (int key = 0; key < kBlock; ++key) {
      const int64_t slot = Slot(tile_.seq, kv_head_, std::min(start + key, end - 1));
      keys_[key] = static_cast<const Stored*>(k) + slot * head_dim;
      values_[key] = static_cast<const Stored*>(v) + slot * head_dim;
      if constexpr (kHasScales) key_scales_[key] = k_scales[slot], value_scales_[key] = v_scales[slot];
      // The hardware cannot guess a page. So long a burst arrives sooner in the second-level cache.
      for (int64_t i = 0; i < head_dim; i += kCacheLine / sizeof(Stored)) {
        __builtin_prefetch(keys_[key] + i, 0, 2);
        __builtin_prefetch(values_[key] + i, 0, 2);
      }
    }
  }

  // Only the keys from `first` to `end` reach the result: any other slot may hold NaN.
  void AttendBlock(Row& row, int first, int end) const {
    float scores[kBlock], weights[kBlock];
    const int first_vector = first / kLanes * kLanes;
    Ints lanes;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Floats tops = Splat(row.top);
    for (int key = first_vector; key < end; key += kLanes) {
      Floats visible =
          ((lanes + key >= first) & (lanes + key < end)) ? Scores(row.query, key) : Splat(-INFINITY);
      Store(scores + key, visible);
      tops = Max(visible, tops);
    }
    const float top = MaxLane(tops);
    const Floats decay = Exp(Splat(row.top - top));
    row.top = top;
    row.totals *= decay;
    for (int key = first_vector; key < end; key += kLanes) {
      Floats each = Exp(Load(scores + key) - top);
      row.totals += each;
      Store(weights + key, kHasScales ? each * Load(value_scales_ + key) : each);
    }
    int64_t i = 0;
    for (; i + 4 * kLanes <= value_dim; i += 4 * kLanes) AddValues<4>(row.out, i, decay, weights, first, end);
    for (; i < value_dim; i += kLanes) AddValues<1>(row.out, i, decay, weights, first, end);
  }

  // Of kLanes keys.
  INLINE Floats Scores(const float* query, int key) const {
    Floats sums[kLanes] = {};
    for (int64_t i = 0; i < head_dim; i += kLanes) {
      const Floats part = Load(query + i);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) sums[lane] += part * Load(keys_[key + lane] + i);
    }
    Floats scores = SumEach<kLanes>(sums);
    if constexpr (kHasScales) scores *= Load(key_scales_ + key);
    return soft_cap ? SoftCapped(scores) : scores;
  }

  template <int kVectors>
  INLINE void AddValues(float* out, int64_t i, Floats decay, const float* weights, int first, int end) const {
    Floats sums[kVectors];
    UNROLLED for (int j = 0; j < kVectors; ++j) sums[j] = decay * Load(out + i + j * kLanes);
    for (int key = first; key < end; ++key) {
      UNROLLED for (int j = 0; j < kVectors; ++j) sums[j] +=
          weights[key] * Load(values_[key] + i + j * kLanes);
    }
    UNROLLED for (int j = 0; j < kVectors; ++j) Store(out + i + j * kLanes, sums[j]);
  }

  const Tile tile_;
  const int64_t kv_head_;
  const Stored *keys_[kBlock], *values_[kBlock];
  float key_scales_[kBlock], value_scales_[kBlock];
};
