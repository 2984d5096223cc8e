// Rows that are sorted by group, each times its group's [depth, width] matrix.
#pragma once

#include <algorithm>
#include <vector>

#include "vectors.h"

template <typename Weight>
struct Grouped {
  static constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;  // a tile fills the registers
  static constexpr int64_t kTileDepth = 32;
  static constexpr int64_t kTaskRows = 192, kTaskColumns = 512;  // their sums stay in cache

  struct Run {
    int64_t group, first, end;
  };

  const float* x;         // [rows, depth]
  const Weight* weights;  // [groups, depth, width], where width is whole vectors
  float* out;             // [rows, width], which starts as zeros
  int64_t depth, width;
  std::vector<Run> runs = {};

  void Plan(const int32_t* sizes, int64_t num_groups, int64_t num_rows) {
    for (int64_t group = 0, row = 0; group < num_groups; ++group) {
      const int64_t end = std::clamp<int64_t>(row + sizes[group], row, num_rows);
      for (; row < end; row = runs.back().end) runs.push_back({group, row, std::min(row + kTaskRows, end)});
    }
  }

  int64_t num_strips() const { return (width + kTaskColumns - 1) / kTaskColumns; }
  int64_t num_tasks() const { return runs.size() * num_strips(); }

  void operator()(int64_t task) const {
    constexpr int64_t kWide = kTileVectors * kLanes;
    const Run& run = runs[task / num_strips()];
    const int64_t first = task % num_strips() * kTaskColumns, end = std::min(first + kTaskColumns, width);
    for (int64_t inner = 0; inner < depth; inner += kTileDepth) {
      int64_t column = first;
      for (; column + kWide <= end; column += kWide) {
        const int64_t to_next = column + 2 * kWide <= end ? kWide : kTileDepth * width + first - column;
        Block<kTileVectors>(run, inner, column, to_next);
      }
      for (; column < end; column += kLanes) Block<1>(run, inner, column, kLanes);
    }
  }

 private:
  // Copies one block of the matrix, whose lines would evict each other, and passes all rows over it.
  // The next block is prefetched evenly over those passes, so that memory and arithmetic work at once.
  template <int kVectors>
  INLINE void Block(const Run& run, int64_t inner, int64_t column, int64_t to_next) const {
    const int64_t count = std::min(kTileDepth, depth - inner);
    const Weight* from = weights + (run.group * depth + inner) * width + column;
    Floats block[kTileDepth][kVectors];
    for (int64_t i = 0; i < count; ++i) {
      UNROLLED for (int v = 0; v < kVectors; ++v) block[i][v] = Load(from + i * width + v * kLanes);
    }
    int64_t line = 0;
    for (int64_t row = run.first; row < run.end; row += kTileRows) {
      for (; line < count && line * (run.end - run.first) < (row + kTileRows - run.first) * count; ++line) {
        const uintptr_t next = reinterpret_cast<uintptr_t>(from + line * width) + to_next * sizeof(Weight);
        Prefetcher{next, kVectors * kLanes * sizeof(Weight)}.Advance();
      }
      Tile<kTileRows>(run.end - row, x + row * depth + inner, block, count, out + row * width + column);
    }
  }

  template <int kRows, int kVectors>
  INLINE void Tile(int64_t num_rows, const float* xs, const Floats (*block)[kVectors], int64_t count,
                   float* to) const {
    if constexpr (kRows > 1) {
      if (num_rows < kRows) return Tile<kRows - 1>(num_rows, xs, block, count, to);
    }
    Floats sums[kRows][kVectors] = {};
    for (int64_t i = 0; i < count; ++i) {
      Floats line[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) line[v] = InRegister(block[i][v]);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats input = Splat(xs[r * depth + i]);
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = InRegister(sums[r][v] + input * line[v]);
      }
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* sum = to + r * width + v * kLanes;
        Store(sum, Load(sum) + sums[r][v]);
      }
    }
  }
};
