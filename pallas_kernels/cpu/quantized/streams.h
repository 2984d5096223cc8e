// The product of a quantised weight with a token or two. Memory is the limit, so elements are decoded as they
// arrive, and never stored.
#pragma once

#include "weight.h"

namespace quantized {

template <typename Format>
class Streams {
 public:
  Streams(const Weight& weight, const std::vector<Run>& runs, const float* x) : weight_(weight) {
    for (const Run& run : runs) {
      if (!Serves(run)) continue;
      if (chunks_.empty()) CutIntoChunks();
      first_inputs_.resize(run.first_token);
      for (int64_t token = run.first_token; token < run.first_token + run.num_tokens; ++token) {
        first_inputs_.push_back(inputs_.size());
        AddToken(x + token * weight.row_words * kPerWord);
      }
    }
  }

  bool Serves(const Run& run) const { return run.num_tokens <= kMaxTokens && weight_.row_words >= kLanes; }

  // A task takes a few rows from each band, and the next task goes on from there. A core gets a quarter more
  // out of memory from eight such streams than from one.
  void Multiply(const Run& run, int64_t task, float* out) const {
    const int64_t band_rows = CeilDiv(weight_.num_rows, kTaskRows) * kRowsPerBand, first = task * kRowsPerBand;
    Factors factors(weight_, run.expert, kTaskRows);
    const float* scales[kBands][kRowsPerBand];
    for (int band = 0; band < kBands; ++band) factors.Add(band * band_rows + first, kRowsPerBand, scales[band]);
    for (int i = 0; i < kRowsPerBand; ++i) {
      Tile tile;
      UNROLLED for (int band = 0; band < kBands; ++band) {
        tile.words[band] = weight_.Row(run.expert, std::min(band * band_rows + first + i, weight_.num_rows - 1));
        tile.scales[band] = scales[band][i];
      }
      for (int64_t token = run.first_token; token < run.first_token + run.num_tokens; ++token) {
        const Inputs* inputs = &inputs_[first_inputs_[token]];
        const Floats sums = weight_.zero_points ? Sums<true>(tile, inputs, factors.to_zero_points)
                                                : Sums<false>(tile, inputs, 0);
        for (int64_t band = 0, row = first + i; band < kBands && row < weight_.num_rows; ++band, row += band_rows) {
          out[token * weight_.num_rows + row] = sums[band];
        }
      }
    }
  }

 private:
  static constexpr int kMaxTokens = 2, kPerWord = Format::kPerWord;
  static constexpr int kBands = std::min(8, kLanes), kRowsPerBand = kTaskRows / kBands;
  static constexpr int kBytesAhead = 512;

  struct Chunk {
    Ints groups;  // of each lane, counted from the first
    int32_t first_word, first_group;
  };
  struct Inputs {
    Floats columns[kPerWord], sum;
  };
  struct Tile {
    const float *words[kBands], *scales[kBands];
  };

  // A chunk is one vector of a row. The last ends with the row, so it may overlap the one before.
  void CutIntoChunks() {
    const int32_t group_words = weight_.group_words;
    chunks_.resize(CeilDiv(weight_.row_words, kLanes));
    inputs_.reserve(kMaxTokens * chunks_.size());
    for (size_t c = 0; c < chunks_.size(); ++c) {
      const int32_t first = std::min<int64_t>(c * kLanes, weight_.row_words - kLanes);
      chunks_[c] = {(LaneNumbers() + first) / group_words - first / group_words, first, first / group_words};
    }
  }

  // Lays a token out as the words hold their columns, with zeros where chunks overlap.
  void AddToken(const float* x) {
    for (size_t c = 0; c < chunks_.size(); ++c) {
      Inputs& inputs = inputs_.emplace_back();
      UNROLLED for (int i = 0; i < kPerWord; ++i) {
        inputs.columns[i] = Load(x + chunks_[c].first_word * kPerWord + i * kLanes);
      }
      Deinterleave<kPerWord>(inputs.columns);
      const Ints is_new = LaneNumbers() + chunks_[c].first_word >= static_cast<int32_t>(c * kLanes);
      UNROLLED for (Floats& column : inputs.columns) inputs.sum += column = is_new ? column : Floats{};
    }
  }

  template <bool kHasZeroPoints>
  INLINE Floats Sums(const Tile& tile, const Inputs* inputs, int64_t to_zero_points) const {
    Floats sums[kBands] = {};
    for (const Chunk& chunk : chunks_) {
      UNROLLED for (int band = 0; band < kBands; ++band) {
        const float *from = tile.words[band] + chunk.first_word, *scales = tile.scales[band] + chunk.first_group;
        Prefetch(reinterpret_cast<uintptr_t>(from) + kBytesAhead);
        const Bits words = (Bits)InRegister(Load(from));
        Floats part = Format::Element(words, 0) * inputs->columns[0];
        UNROLLED for (int i = 1; i < kPerWord; ++i) part += Format::Element(words, i) * inputs->columns[i];
        if constexpr (kHasZeroPoints) part -= Pick(Load(scales + to_zero_points), chunk.groups) * inputs->sum;
        sums[band] += part * Pick(Load(scales), chunk.groups);
      }
      ++inputs;
    }
    return SumEach<kBands>(sums);
  }

  const Weight& weight_;
  std::vector<Chunk> chunks_;
  std::vector<Inputs> inputs_;        // for each chunk of each token that is served
  std::vector<size_t> first_inputs_;  // by token
};

}  // namespace quantized
