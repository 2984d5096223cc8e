// The short convolution and the gated delta rule over a ragged batch. Each updates its pool in place.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

// A sequence that has tokens. Its read slot is negative if it starts from zeros.
struct Run {
  int64_t start, end, read_slot, write_slot;
};

// A task takes some channels of one sequence.
struct Convolution {
  static constexpr int64_t kTaskChannels = 1024;

  const float* x;       // [tokens, channels]
  const float* weight;  // [num_kept + 1, channels]
  float* pool;          // [slots, num_kept, channels]
  float* out;           // like x
  int64_t channels, num_kept;

  int64_t tasks_per_run() const { return (channels + kTaskChannels - 1) / kTaskChannels; }

  void operator()(const Run& run, int64_t task) const {
    static constexpr float kZeros[kTaskChannels] = {};
    const int64_t first = task * kTaskChannels, count = std::min(kTaskChannels, channels - first);
    auto kept = [&](int64_t slot, int64_t row) { return pool + (slot * num_kept + row) * channels + first; };
    auto input = [&](int64_t token) -> const float* {
      if (token >= run.start) return x + token * channels + first;
      return run.read_slot < 0 ? kZeros : kept(run.read_slot, num_kept + token - run.start);
    };
    for (int64_t token = run.start; token < run.end; ++token) {
      float* sums = out + token * channels + first;  // they start as zeros
      for (int64_t tap = 0; tap <= num_kept; ++tap) {
        const float *inputs = input(token - num_kept + tap), *weights = weight + tap * channels + first;
        for (int64_t i = 0; i < count; i += kLanes) {
          Store(sums + i, Load(sums + i) + Load(inputs + i) * Load(weights + i));
        }
      }
    }
    // Oldest first, so that in one slot no row is overwritten before it has moved.
    for (int64_t row = 0; row < num_kept; ++row) {
      std::copy_n(input(run.end - num_kept + row), count, kept(run.write_slot, row));
    }
  }
};

// A task takes one head of one sequence, token by token. The rows of a state do not mix, so a few at a time
// stay in the first-level cache for all tokens, and chunks would only add arithmetic.
struct DeltaRule {
  static constexpr int kRows = kLanes;

  const float *q, *k;             // [tokens, key_heads, key_dim]
  const float* v;                 // [tokens, heads, value_dim]
  const float *log_decay, *beta;  // [tokens, heads]
  float* pool;                    // [slots, heads, value_dim, key_dim]
  float* out;                     // like v
  int64_t key_heads, heads, key_dim, value_dim;

  int64_t tasks_per_run() const { return heads; }

  void operator()(const Run& run, int64_t head) const {
    constexpr int64_t kTokens = 16;  // whose inputs, a page apart each, stay cached while all rows pass
    const int64_t size = value_dim * key_dim;
    float* state = pool + (run.write_slot * heads + head) * size;
    if (run.read_slot < 0) std::fill_n(state, size, 0.f);
    const float* given = run.read_slot < 0 ? state : pool + (run.read_slot * heads + head) * size;
    for (int64_t first = run.start; first < run.end; first += kTokens) {
      const int64_t count = std::min(kTokens, run.end - first);
      float decays[kTokens];
      for (int64_t i = 0; i < count; ++i) decays[i] = std::exp(log_decay[(first + i) * heads + head]);
      for (int64_t row = 0; row < value_dim; row += kRows) {
        for (int64_t i = 0; i < count; ++i) {
          const float* from = first + i == run.start ? given : state;
          Advance(first + i, head, row, decays[i], from + row * key_dim, state + row * key_dim);
        }
      }
    }
  }

 private:
  INLINE void Advance(int64_t token, int64_t head, int64_t row, float decay, const float* from, float* to) const {
    const int64_t keys = (token * key_heads + head / (heads / key_heads)) * key_dim;
    const int64_t values = (token * heads + head) * value_dim + row;
    Floats recalled[kRows] = {}, read[kRows] = {};
    for (int64_t i = 0; i < key_dim; i += kLanes) {
      const Floats key = Load(k + keys + i);
      UNROLLED for (int r = 0; r < kRows; ++r) recalled[r] += Load(from + r * key_dim + i) * key;
    }
    float updates[kRows];
    Store(updates, beta[token * heads + head] * (Load(v + values) - decay * SumEach<kRows>(recalled)));
    for (int64_t i = 0; i < key_dim; i += kLanes) {
      const Floats key = Load(k + keys + i), query = Load(q + keys + i);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats next = decay * Load(from + r * key_dim + i) + updates[r] * key;
        Store(to + r * key_dim + i, next);
        read[r] += next * query;
      }
    }
    Store(out + values, SumEach<kRows>(read));
  }
};
