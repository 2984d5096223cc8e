// Attention where many query heads share a KV head, as in a latent cache. It is then bound by arithmetic.
//
// A vector's lanes are the heads of one token, so both products are tiles of a matrix product, the softmax
// works within lanes, and nothing is masked.
#pragma once

#include "attention.h"

// Attends one tile with one part of the query heads of one KV head.
template <typename Stored>
class ManyHeadsAttention : AttentionProblem {
 public:
  // A part is one vector of heads. With fewer than two parts, it pays only where the heads are wide.
  static bool Serves(const AttentionProblem& problem) {
    return problem.num_heads / problem.num_kv_heads >= (problem.head_dim >= 256 ? kLanes : 2 * kLanes);
  }
  static int64_t CountParts(const AttentionProblem& problem) {
    return problem.num_kv_heads * ((problem.num_heads / problem.num_kv_heads + kLanes - 1) / kLanes);
  }

  ManyHeadsAttention(const AttentionProblem& problem, const Tile& tile, int64_t part)
      : AttentionProblem(problem),
        tile_(tile),
        kv_head_(part % num_kv_heads),
        first_head_(kv_head_ * (num_heads / num_kv_heads) + part / num_kv_heads * kLanes),
        num_own_(std::min<int64_t>((kv_head_ + 1) * (num_heads / num_kv_heads) - first_head_, kLanes)),
        queries_(head_dim),
        sums_(value_dim),
        widened_(kIsFloat ? 0 : kBlock * (k == v ? 1 : 2) * head_dim) {}

  void Run() {
    for (int64_t token = 0; token < tile_.num_tokens; ++token) {
      const int64_t row = (tile_.first_token + token) * num_heads + first_head_;
      const int64_t end = tile_.first_position + token + 1;
      Start(q + row * head_dim);
      for (int64_t start = FirstVisible(end - 1); start < end; start += kBlock) {
        AttendBlock(start, std::min<int64_t>(end - start, kBlock));
      }
      Finish(out + row * value_dim);
    }
  }

 private:
  static constexpr int kRun = 8;     // keys, or columns of V, summed at once: enough to hide a sum's latency
  static constexpr int kBlock = 64;  // keys
  static constexpr bool kIsFloat = sizeof(Stored) == 4;

  void Start(const float* rows) {
    std::fill(sums_.begin(), sums_.end(), Floats{});
    for (int head = 0; head < num_own_; ++head) {
      top_[head] = std::max(sinks[first_head_ + head], kLowest);
      total_[head] = top_[head] != kLowest;  // a sink is a first key
    }
    for (int64_t i = 0; i < head_dim; ++i) {
      for (int head = 0; head < num_own_; ++head) queries_[i][head] = rows[head * head_dim + i];
    }
  }

  void Finish(float* rows) {
    for (int64_t i = 0; i < value_dim; ++i) {
      const Floats column = sums_[i] / total_;
      for (int head = 0; head < num_own_; ++head) rows[head * value_dim + i] = column[head];
    }
  }

  // A row of the cache in float32. It is put at `index` of `widened_` if it has to be converted.
  const float* Row(const void* cache, const float* scales, int64_t slot, int index) {
    const Stored* stored = static_cast<const Stored*>(cache) + slot * head_dim;
    if constexpr (kIsFloat) {
      return stored;
    } else {
      float *row = &widened_[index * head_dim], scale = scales ? scales[slot] : 1;
      for (int64_t i = 0; i < head_dim; i += kLanes) Store(row + i, Load(stored + i) * scale);
      return row;
    }
  }

  void AttendBlock(int64_t start, int count) {
    const float *keys[kBlock], *values[kBlock];
    for (int key = 0; key < count; ++key) {
      const int64_t slot = Slot(tile_.seq, kv_head_, start + key);
      keys[key] = Row(k, k_scales, slot, key);
      values[key] = k == v ? keys[key] : Row(v, v_scales, slot, kBlock + key);
    }
    std::fill(keys + count, keys + kBlock, keys[0]);  // scored to fill a run, and then ignored
    Floats weights[kBlock], top = top_, total = {};
    for (int key = 0; key < count; key += kRun) Score(keys + key, weights + key);
    for (int key = 0; key < count; ++key) {
      if (soft_cap) weights[key] = SoftCapped(weights[key]);
      top = Max(weights[key], top);
    }
    for (int key = 0; key < count; ++key) total += weights[key] = Exp(weights[key] - top);
    const Floats decay = Exp(top_ - top);
    top_ = top;
    total_ = total_ * decay + total;
    for (int64_t column = 0; column < value_dim; column += kRun) AddValues(column, values, weights, count, decay);
  }

  // Of kRun keys.
  INLINE void Score(const float* const* keys, Floats* scores) const {
    Floats sums[kRun] = {};
    for (int64_t i = 0; i < head_dim; ++i) {
      const Floats query = InRegister(queries_[i]);
      UNROLLED for (int key = 0; key < kRun; ++key) sums[key] += keys[key][i] * query;
    }
    UNROLLED for (int key = 0; key < kRun; ++key) scores[key] = sums[key];
  }

  // To kRun columns of the result.
  INLINE void AddValues(int64_t column, const float* const* values, const Floats* weights, int count, Floats decay) {
    Floats sums[kRun];
    UNROLLED for (int i = 0; i < kRun; ++i) sums[i] = decay * sums_[column + i];
    for (int key = 0; key < count; ++key) {
      const Floats weight = InRegister(weights[key]);
      UNROLLED for (int i = 0; i < kRun; ++i) sums[i] += values[key][column + i] * weight;
    }
    UNROLLED for (int i = 0; i < kRun; ++i) sums_[column + i] = sums[i];
  }

  const Tile tile_;
  const int64_t kv_head_, first_head_, num_own_;
  std::vector<Floats> queries_, sums_;  // by column
  std::vector<float> widened_;
  Floats top_ = {}, total_ = {};  // the highest score so far, and the sum of the weights
};
