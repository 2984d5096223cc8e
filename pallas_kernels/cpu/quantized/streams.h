// The product of a quantised weight with a few tokens. Elements are decoded as they arrive from memory, and
// never stored.
#pragma once

#include <memory>

#include "formats.h"
#include "pairs.h"
#include "weight.h"

namespace quantized {

template <typename Format, bool kInPairs>
class Streams {
 public:
  Streams(const Weight& weight, const std::vector<Run>& runs, const float* x)
      : weight_(weight), num_chunks_(CeilDiv(weight.row_words, kLanes)) {
    int64_t num_tokens = 0;
    for (const Run& run : runs) num_tokens += run.num_tokens <= kMaxTokens ? run.num_tokens : 0;
    if (num_tokens == 0 || !CutIntoChunks()) return;
    inputs_.reset(new Inputs[num_tokens * num_chunks_]);
    Inputs* next = inputs_.get();
    for (const Run& run : runs) {
      inputs_of_run_.push_back(run.num_tokens <= kMaxTokens ? next : nullptr);
      for (int64_t i = 0; inputs_of_run_.back() && i < run.num_tokens; ++i, next += num_chunks_) {
        LayOut(x + (run.first_token + i) * weight.row_words * kPerWord, next);
      }
    }
  }

  bool Serves(int64_t run_index) const { return inputs_ && inputs_of_run_[run_index]; }
  bool ServesAll() const { return inputs_ && !std::count(inputs_of_run_.begin(), inputs_of_run_.end(), nullptr); }

  // A task takes a few rows from each band, and the next task goes on from there. A core gets a third more out
  // of memory from four such streams than from one.
  void Multiply(const Run& run, int64_t run_index, int64_t task, float* out) const {
    Rows rows{run.expert, task * kRowsPerBand, CeilDiv(weight_.num_rows, kTaskRows) * kRowsPerBand};
    Factors factors(weight_, run.expert, kTaskRows);
    for (int band = 0; band < kBands; ++band) factors.Add(rows.At(band, 0), kRowsPerBand, rows.scales[band]);
    rows.to_zero_points = factors.to_zero_points;
    const bool restores = Reader::kGivesSubnormals && SetZeroesSubnormals(false);
    for (int64_t token = 0; token < run.num_tokens; token += 2) {
      const Inputs* inputs = inputs_of_run_[run_index] + token * num_chunks_;
      float* to = out + (run.first_token + token) * weight_.num_rows;
      token + 1 < run.num_tokens ? Pass<2>(rows, inputs, to) : Pass<1>(rows, inputs, to);
    }
    if (restores) SetZeroesSubnormals(true);
  }

 private:
  using Reader = std::conditional_t<kInPairs, PlainReader<Format>, typename Format::Reader>;
  static constexpr int kMaxTokens = 4, kPerWord = Format::kPerWord;
  static constexpr int kBands = 4, kRowsPerBand = kTaskRows / kBands;
  static constexpr int kBytesAhead = 1024;
  static constexpr bool kHasOffsets = Reader::Offset(0) != 0;

  enum Scaling { kByRow, kByGroup, kWithZeroPoints };
  // One vector of a row. The last ends with the row, so it may overlap the one before.
  struct Chunk {
    Ints groups;  // of each lane, counted from the first
    int64_t first_word, first_group;
  };
  struct Inputs {
    Floats columns[kInPairs ? kPerWord / 2 : kPerWord];  // as pairs, or else over their gains
    Floats unit, start;                                  // of the pairs; what cancels the offsets
    Floats sum;                                          // what a zero point multiplies
  };
  struct Rows {
    int64_t expert, first, per_band, to_zero_points;
    const float* scales[kBands][kRowsPerBand];

    int64_t At(int band, int i) const { return band * per_band + first + i; }
  };

  // False if rows or groups are too short for this kernel.
  bool CutIntoChunks() {
    const int32_t row_words = weight_.row_words, group_words = weight_.group_words;
    if (row_words < kLanes) return false;
    chunks_.reset(new Chunk[num_chunks_]);
    for (int32_t c = 0, group = 0; c < num_chunks_; ++c) {
      const int32_t first = std::min(c * kLanes, row_words - kLanes);
      while ((group + 1) * group_words <= first) ++group;
      Ints groups = {};
      for (int32_t edge = (group + 1) * group_words - first; edge < kLanes; edge += group_words) {
        groups -= LaneNumbers() >= edge;
      }
      if (groups[kLanes - 1] >= kNearby) return false;
      chunks_[c] = {groups, first, group};
    }
    return true;
  }

  // As the words hold their columns, with zeros where chunks overlap.
  void LayOut(const float* x, Inputs* to) const {
    for (int32_t c = 0; c < num_chunks_; ++c) {
      const int32_t first_word = chunks_[c].first_word;
      Floats columns[kPerWord], start = {}, sum = {};
      Ints size = {};
      UNROLLED for (int i = 0; i < kPerWord; ++i) columns[i] = Load(x + first_word * kPerWord + i * kLanes);
      Transpose<kPerWord>(columns, columns);
      UNROLLED for (int i = 0; i < kPerWord; ++i) {
        sum += columns[i] = LaneNumbers() + first_word >= c * kLanes ? columns[i] : Floats{};
        start -= columns[i] * Reader::Offset(i);
        size = LargerSize(size, columns[i]);
      }
      to[c].sum = sum;
      if constexpr (kInPairs) {
        to[c].unit = UnitFor(size) * Format::kPairUnit;
        UNROLLED for (int i = 0; i < kPerWord / 2; ++i) {
          to[c].columns[i] = ToPair(columns[i], columns[i + kPerWord / 2], 1 / UnitFor(size));
        }
      } else {
        to[c].start = start;
        UNROLLED for (int i = 0; i < kPerWord; ++i) to[c].columns[i] = columns[i] * (1 / Reader::Gain(i));
      }
    }
  }

  template <int kTokens>
  INLINE void Pass(const Rows& rows, const Inputs* inputs, float* out) const {
    if constexpr (Format::kIsInteger) {
      if (weight_.zero_points) return Pass<kTokens, kWithZeroPoints>(rows, inputs, out);
    }
    if constexpr (!kHasOffsets) {  // which are cancelled in each chunk, before they cost precision
      if (weight_.num_groups == 1) return Pass<kTokens, kByRow>(rows, inputs, out);
    }
    Pass<kTokens, kByGroup>(rows, inputs, out);
  }

  template <int kTokens, Scaling kScaling>
  __attribute__((noinline)) void Pass(const Rows& rows, const Inputs* inputs, float* out) const {
    const int64_t num_rows = weight_.num_rows, num_chunks = num_chunks_;
    for (int i = 0; i < kRowsPerBand; ++i) {
      const float *words[kBands], *scales[kBands];
      UNROLLED for (int band = 0; band < kBands; ++band) {
        words[band] = weight_.Row(rows.expert, std::min(rows.At(band, i), num_rows - 1));
        scales[band] = rows.scales[band][i];
      }
      Floats sums[kTokens][kBands] = {}, parts[2][kBands] = {};
      Reader readers[kBands];
      for (int64_t c = 0; c < num_chunks; ++c) {
        const Chunk& chunk = chunks_[c];
        MultiplyChunk<kTokens, kScaling == kByRow>(readers, words, chunk.first_word, inputs + c, parts);
        if constexpr (kScaling != kByRow) AddScaled<kTokens, kScaling>(rows, scales, chunk, inputs + c, parts, sums);
      }
      if constexpr (kScaling == kByRow) AddScaled<kTokens, kScaling>(rows, scales, Chunk{}, inputs, parts, sums);
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        UNROLLED for (int band = 0; band < kBands; ++band) sums[t][band] = readers[band].Finish(sums[t][band]);
        const Floats totals = SumEach<kBands>(sums[t]);
        UNROLLED for (int band = 0; band < kBands; ++band) {
          if (rows.At(band, i) < num_rows) out[t * num_rows + rows.At(band, i)] = totals[band];
        }
      }
    }
  }

  // Each of two tokens has a part. One token has both, so that no multiply-add waits for the one before.
  template <int kTokens, bool kContinues>
  INLINE void MultiplyChunk(Reader* readers, const float* const* words, int64_t first_word,
                            const Inputs* inputs, Floats (*parts)[kBands]) const {
    UNROLLED for (int band = 0; band < kBands; ++band) {
      Prefetch(reinterpret_cast<uintptr_t>(words[band] + first_word) + kBytesAhead);
      readers[band].Take((Bits)Load(words[band] + first_word));
      UNROLLED for (int t = 0; t < (kContinues ? 0 : 2); ++t) {
        parts[t][band] = kHasOffsets && t < kTokens ? inputs[t * num_chunks_].start : -Floats{};
      }
    }
    if constexpr (kInPairs) {
      UNROLLED for (int band = 0; band < kBands; ++band) {
        UNROLLED for (int t = 0; t < kTokens; ++t) {
          const Inputs& own = inputs[t * num_chunks_];
          Floats sums = {};
          UNROLLED for (int i = 0; i < kPerWord / 2; ++i) {
            sums = PairProducts::Add(sums, Format::Pair(readers[band].words, i), own.columns[i]);
          }
          parts[t][band] += ToFloats((Bits)sums) * own.unit;
        }
      }
      return;
    }
    UNROLLED for (int i = 0; i < kPerWord; ++i) {
      Floats columns[kTokens];
      UNROLLED for (int t = 0; t < kTokens; ++t) columns[t] = InRegister(inputs[t * num_chunks_].columns[i]);
      UNROLLED for (int band = 0; band < kBands; ++band) {
        const Floats elements = readers[band][i];
        UNROLLED for (int t = 0; t < kTokens; ++t) {
          Floats& part = parts[kTokens == 1 ? i % 2 : t][band];
          part = InRegister(part + elements * columns[t]);
        }
      }
    }
  }

  template <int kTokens, Scaling kScaling>
  INLINE void AddScaled(const Rows& rows, const float* const* scales, const Chunk& chunk, const Inputs* inputs,
                        const Floats (*parts)[kBands], Floats (*sums)[kBands]) const {
    UNROLLED for (int band = 0; band < kBands; ++band) {
      const float* own = scales[band] + chunk.first_group;
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        Floats part = kTokens == 1 && !kInPairs ? parts[0][band] + parts[1][band] : parts[t][band];
        if constexpr (kScaling == kWithZeroPoints) {
          part -= PickNearby(own + rows.to_zero_points, chunk.groups) * inputs[t * num_chunks_].sum;
        }
        sums[t][band] += part * (kScaling == kByRow ? Splat(*own) : PickNearby(own, chunk.groups));
      }
    }
  }

  const Weight& weight_;
  const int64_t num_chunks_;
  std::unique_ptr<Chunk[]> chunks_;
  std::unique_ptr<Inputs[]> inputs_;          // for each chunk of each token that is served
  std::vector<const Inputs*> inputs_of_run_;  // null if it is not served
};

}  // namespace quantized
