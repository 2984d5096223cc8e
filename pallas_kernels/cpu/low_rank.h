// Adds to each token's output what its own adapter gives: y += x a' b. Only the adapters in use are read.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"

template <typename Weight>
struct LowRank {
  static constexpr int kTileTokens = kRegisters == 32 ? 4 : 2, kTileRanks = 4, kTileVectors = 4;
  static constexpr int kTaskTokens = 16;

  // Some tokens of one adapter, in one part of the output.
  struct Task {
    const Weight *a, *b;  // [rank, depth] and [rank, width]; depth and width are whole vectors
    int64_t rank, column, width, first, count;
  };

  const float* x;  // [num_tokens, depth]
  float* y;        // [num_tokens, size_out]
  int64_t depth, size_out;
  std::vector<int32_t> tokens;  // those with an adapter, by slot
  std::vector<Task> tasks;
  int64_t work = 0;

  void Sort(const int32_t* slots, int64_t num_tokens, int64_t num_slots) {
    for (int32_t token = 0; token < num_tokens; ++token) {
      if (slots[token] >= 0 && slots[token] < num_slots) tokens.push_back(token);
    }
    std::stable_sort(tokens.begin(), tokens.end(), [&](int i, int j) { return slots[i] < slots[j]; });
  }

  // `of_slot` gives a task without its tokens.
  template <typename OfSlot>
  void Plan(const int32_t* slots, const OfSlot& of_slot) {
    for (size_t first = 0, end = 0; first < tokens.size(); first = end) {
      const int32_t slot = slots[tokens[first]];
      while (end < tokens.size() && end - first < kTaskTokens && slots[tokens[end]] == slot) ++end;
      Task task = of_slot(slot);
      task.rank = (task.rank + kTileRanks - 1) / kTileRanks * kTileRanks;  // the rest of a tile is zeros
      task.first = first, task.count = end - first;
      work += task.count * task.rank * (depth + task.width);
      if (task.rank > 0) tasks.push_back(task);
    }
  }

  // Each half fetches what the next one reads, so that memory never rests.
  void operator()(int64_t index) const {
    const Task &task = tasks[index], &next = tasks[std::min<size_t>(index + 1, tasks.size() - 1)];
    const int64_t passes = (task.count + kTileTokens - 1) / kTileTokens;
    thread_local std::vector<float> scratch;
    scratch.resize(kTaskTokens * task.rank);
    float* hidden = scratch.data();

    Prefetcher ahead = Spread(task.b, task.rank * task.width, passes * task.rank / kTileRanks * depth / kLanes);
    for (int64_t token = 0; token < task.count; token += kTileTokens) {
      for (int64_t row = 0; row < task.rank; row += kTileRanks) Shrink<kTileTokens>(task, token, row, hidden, ahead);
    }
    constexpr int kTileWidth = kTileVectors * kLanes;
    ahead = Spread(next.a, next.rank * depth, passes * task.rank * ((task.width + kTileWidth - 1) / kTileWidth));
    for (int64_t token = 0; token < task.count; token += kTileTokens) {
      for (int64_t column = 0; column < task.width; column += kTileWidth) {
        Expand<kTileTokens, kTileVectors>(task, token, column, hidden, ahead);
      }
    }
  }

 private:
  static Prefetcher Spread(const Weight* from, int64_t count, int64_t num_steps) {
    return {reinterpret_cast<uintptr_t>(from), (count * sizeof(Weight) + num_steps - 1) / num_steps};
  }

  template <int kTokens>
  INLINE void Shrink(const Task& task, int64_t token, int64_t row, float* hidden, Prefetcher& ahead) const {
    if constexpr (kTokens > 1) {
      if (task.count - token < kTokens) return Shrink<kTokens - 1>(task, token, row, hidden, ahead);
    }
    const float* xs[kTokens];
    UNROLLED for (int t = 0; t < kTokens; ++t) xs[t] = x + tokens[task.first + token + t] * depth;
    Floats sums[kTokens][kTileRanks] = {};
    for (int64_t i = 0; i < depth; i += kLanes) {
      ahead.Advance();
      Floats inputs[kTokens];
      UNROLLED for (int t = 0; t < kTokens; ++t) inputs[t] = InRegister(Load(xs[t] + i));
      UNROLLED for (int r = 0; r < kTileRanks; ++r) {
        const Floats weights = InRegister(Load(task.a + (row + r) * depth + i));
        UNROLLED for (int t = 0; t < kTokens; ++t) sums[t][r] += inputs[t] * weights;
      }
    }
    UNROLLED for (int t = 0; t < kTokens; ++t) {
      const Floats totals = SumEach<kTileRanks>(sums[t]);
      std::memcpy(hidden + (token + t) * task.rank + row, &totals, kTileRanks * sizeof(float));
    }
  }

  template <int kTokens, int kVectors>
  INLINE void Expand(const Task& task, int64_t token, int64_t column, const float* hidden, Prefetcher& ahead) const {
    if constexpr (kTokens > 1) {
      if (task.count - token < kTokens) return Expand<kTokens - 1, kVectors>(task, token, column, hidden, ahead);
    }
    if constexpr (kVectors > 1) {
      if (task.width - column < kVectors * kLanes) {
        return Expand<kTokens, kVectors - 1>(task, token, column, hidden, ahead);
      }
    }
    Floats sums[kTokens][kVectors] = {};
    for (int64_t row = 0; row < task.rank; ++row) {
      ahead.Advance();
      Floats weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        weights[v] = InRegister(Load(task.b + row * task.width + column + v * kLanes));
      }
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        const Floats share = Splat(hidden[(token + t) * task.rank + row]);
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[t][v] += share * weights[v];
      }
    }
    UNROLLED for (int t = 0; t < kTokens; ++t) {
      float* to = y + tokens[task.first + token + t] * size_out + task.column + column;
      UNROLLED for (int v = 0; v < kVectors; ++v) Store(to + v * kLanes, Load(to + v * kLanes) + sums[t][v]);
    }
  }
};
