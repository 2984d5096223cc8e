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
  static bool Serves(const AttentionProblem& problem) { return problem.num_heads / problem.num_kv_heads >= kHeads; }
  static int64_t CountParts(const AttentionProblem& problem) {
    return problem.num_kv_heads * ((problem.num_heads / problem.num_kv_heads + kHeads - 1) / kHeads);
  }

  ManyHeadsAttention(const AttentionProblem& problem, const Tile& tile, int64_t part)
      : AttentionProblem(problem),
        tile_(tile),
        kv_head_(part % num_kv_heads),
        first_head_(kv_head_ * (num_heads / num_kv_heads) + part / num_kv_heads * kHeads),
        num_own_(std::min<int64_t>((kv_head_ + 1) * (num_heads / num_kv_heads) - first_head_, kHeads)),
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
  static constexpr int kVectors = 2, kHeads = kVectors * kLanes;
  static constexpr int kRun = kRegisters / 2 / kVectors;  // keys, or columns of V, whose sums fill the registers
  static constexpr int kBlock = 64;                       // keys
  static constexpr bool kIsFloat = sizeof(Stored) == 4;

  struct PerHead {
    Floats vectors[kVectors];
    float Get(int head) const { return vectors[head / kLanes][head % kLanes]; }
    void Set(int head, float value) { vectors[head / kLanes][head % kLanes] = value; }
  };

  void Start(const float* rows) {
    std::fill(sums_.begin(), sums_.end(), PerHead{});
    for (int head = 0; head < num_own_; ++head) {
      top_.Set(head, std::max(sinks[first_head_ + head], kLowest));
      total_.Set(head, top_.Get(head) != kLowest);  // a sink is a first key
    }
    for (int64_t i = 0; i < head_dim; ++i) {
      for (int head = 0; head < num_own_; ++head) queries_[i].Set(head, rows[head * head_dim + i]);
    }
  }

  void Finish(float* rows) {
    for (int64_t i = 0; i < value_dim; ++i) {
      UNROLLED for (int j = 0; j < kVectors; ++j) sums_[i].vectors[j] /= total_.vectors[j];
      for (int head = 0; head < num_own_; ++head) rows[head * value_dim + i] = sums_[i].Get(head);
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
    PerHead weights[kBlock], decay;
    for (int key = 0; key < count; key += kRun) Score(keys + key, weights + key);
    for (int j = 0; j < kVectors; ++j) {
      Floats top = top_.vectors[j];
      for (int key = 0; key < count; ++key) {
        Floats& score = weights[key].vectors[j];
        if (soft_cap) score = SoftCapped(score);
        top = Max(score, top);
      }
      decay.vectors[j] = Exp(top_.vectors[j] - top);
      Floats total = {};
      for (int key = 0; key < count; ++key) total += weights[key].vectors[j] = Exp(weights[key].vectors[j] - top);
      top_.vectors[j] = top;
      total_.vectors[j] = total_.vectors[j] * decay.vectors[j] + total;
    }
    for (int64_t column = 0; column < value_dim; column += kRun) AddValues(column, values, weights, count, decay);
  }

  // Of kRun keys.
  INLINE void Score(const float* const* keys, PerHead* scores) const {
    Floats sums[kRun][kVectors] = {};
    for (int64_t i = 0; i < head_dim; ++i) {
      UNROLLED for (int key = 0; key < kRun; ++key) {
        const Floats each = InRegister(Splat(keys[key][i]));
        UNROLLED for (int j = 0; j < kVectors; ++j) sums[key][j] += each * queries_[i].vectors[j];
      }
    }
    UNROLLED for (int key = 0; key < kRun; ++key) {
      UNROLLED for (int j = 0; j < kVectors; ++j) scores[key].vectors[j] = sums[key][j];
    }
  }

  // To kRun columns of the result.
  INLINE void AddValues(int64_t column, const float* const* values, const PerHead* weights, int count,
                        const PerHead& decay) {
    Floats sums[kRun][kVectors];
    UNROLLED for (int i = 0; i < kRun; ++i) {
      UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] = decay.vectors[j] * sums_[column + i].vectors[j];
    }
    for (int key = 0; key < count; ++key) {
      UNROLLED for (int i = 0; i < kRun; ++i) {
        const Floats each = InRegister(Splat(values[key][column + i]));
        UNROLLED for (int j = 0; j < kVectors; ++j) sums[i][j] += each * weights[key].vectors[j];
      }
    }
    UNROLLED for (int i = 0; i < kRun; ++i) {
      UNROLLED for (int j = 0; j < kVectors; ++j) sums_[column + i].vectors[j] = sums[i][j];
    }
  }

  const Tile tile_;
  const int64_t kv_head_, first_head_, num_own_;
  std::vector<PerHead> queries_, sums_;  // by column
  std::vector<float> widened_;
  PerHead top_ = {}, total_ = {};  // the highest score so far, and the sum of the weights
};
