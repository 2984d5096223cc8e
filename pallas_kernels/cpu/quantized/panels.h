// The product of a quantised weight with many tokens. Arithmetic is the limit, so a panel of the weight is
// decoded once into the first-level cache, a row to a lane, and all tokens pass it.
#pragma once

#include "formats.h"
#include "pairs.h"
#include "weight.h"

namespace quantized {

// One task: kTaskRows rows, times the tokens of a run.
class Panels {
 public:
  static constexpr int kMaxTokens = 128;  // their inputs stay in the second-level cache from task to task

  Panels(const Weight& weight, const Run& run, int64_t task)
      : weight_(weight), run_(run), first_row_(task * kTaskRows), factors_(weight, run.expert, kTaskRows) {
    factors_.Add(first_row_, kTaskRows, scales_);
  }

  template <typename Format>
  void Multiply(const float* x, float* out) {
    constexpr int kPerWord = Format::kPerWord;
    auto fill = [&](Bits words, Floats scales, Floats zero_points, Floats* to) {
      if (Format::kIsInteger && weight_.zero_points) {
        UNROLLED for (int i = 0; i < kPerWord; ++i) to[i * kVectors] = (Format::Element(words, i) - zero_points) * scales;
      } else {
        UNROLLED for (int i = 0; i < kPerWord; ++i) to[i * kVectors] = Format::Element(words, i) * scales;
      }
    };
    auto add = [](Floats total, Floats sums, int64_t, int64_t, int) { return total + sums; };
    Sweep<FloatProducts, kPerWord>({x, weight_.row_words * kPerWord, kLines}, fill, add);
    Write(out);
  }

  template <typename Format>
  void Multiply(const PairedInputs<Format::kPerWord>& x, float* out) {
    constexpr int kPerWord = Format::kPerWord / 2;
    auto fill = [&](Bits words, Floats, Floats zero_points, Floats* to) {
      const auto offsets = (Shorts)ToPair(zero_points, zero_points, Splat(1));
      UNROLLED for (int i = 0; i < kPerWord; ++i) to[i * kVectors] = (Floats)((Shorts)Format::Pair(words, i) - offsets);
    };
    const std::unique_ptr<Floats[]> scales(new Floats[x.num_spans * kVectors]);
    for (int32_t span = 0, group = 0; span < x.num_spans; ++span) {
      group += span * x.span_words >= (group + 1) * weight_.group_words;
      UNROLLED for (int v = 0; v < kVectors; ++v) scales[span * kVectors + v] = Column(v, group) * Format::kPairUnit;
    }
    const float* units = &x.units[run_.first_token * x.num_spans];
    auto add = [units, num_spans = x.num_spans, scales = scales.get()](Floats total, Floats sums, int64_t token,
                                                                       int64_t span, int vector) {
      return total + ToFloats((Bits)sums) * units[token * num_spans + span] * scales[span * kVectors + vector];
    };
    Sweep<PairProducts, kPerWord>({x.pairs.get(), x.stride, x.span_words * kPerWord}, fill, add);
    Write(out);
  }

  // Of int8 weights with one scale to a row, and int8 inputs with the sum of each token's.
  void MultiplyIntegers(const float* x, const int32_t* input_sums, float* out) {
    if constexpr (Int8Products::kExists) {
      auto fill = [](Bits words, Floats, Floats, Floats* to) {
        *to = (Floats)(words ^ Int8Products::kOffset * 0x01010101u);
      };
      auto add = [](Floats total, Floats sums, int64_t, int64_t, int) { return (Floats)((Bits)total + (Bits)sums); };
      Sweep<Int8Products, 1>({x, weight_.row_words, kLines}, fill, add);
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats scales = Column(vector, 0);
        for (int64_t token = 0; token < run_.num_tokens; ++token) {
          const uint32_t excess = Int8Products::kOffset * static_cast<uint32_t>(input_sums[run_.first_token + token]);
          sums_[token][vector] = ToFloats((Bits)sums_[token][vector] - excess) * scales;
        }
      }
      Write(out);
    }
  }

 private:
  static constexpr int kVectors = kTaskRows / kLanes, kLines = 128;
  template <typename Products>  // a tile fills the registers, but for one that a pair's product passes through
  static constexpr int kTileTokens = kRegisters / 4 - std::is_same_v<Products, PairProducts>;

  // Each token has a word for each line. Its sums leave the registers after every span of lines.
  struct Inputs {
    const float* words;
    int64_t stride, span;
  };

  // `fill(words, scales, zero_points, to)` turns a word of each of a vector's rows into kPerWord lines.
  // `add(total, sums, token, span, vector)` is the total after a span.
  template <typename Products, int kPerWord, typename Fill, typename Add>
  INLINE void Sweep(Inputs x, const Fill& fill, const Add& add) {
    const int64_t row_words = weight_.row_words, num_passes = CeilDiv(run_.num_tokens, kTileTokens<Products>);
    // The next task's rows are prefetched evenly over all passes, so that memory and arithmetic work at once.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(weight_.Row(run_.expert, first_row_)) + kTaskRows * row_words * 4,
                     static_cast<uintptr_t>(CeilDiv(kTaskRows * 4, kPerWord * num_passes))};
    std::memset(sums_, 0, run_.num_tokens * sizeof sums_[0]);
    x.words += run_.first_token * x.stride;
    for (int64_t start = 0; start < row_words; start += kLines / kPerWord, x.words += kLines) {
      const int64_t end = std::min<int64_t>(start + kLines / kPerWord, row_words);
      for (int vector = 0; vector < kVectors; ++vector) FillPanel<kPerWord>(vector, start, end, fill);
      Pass<Products>(x, start * kPerWord / x.span, (end - start) * kPerWord, add, ahead);
    }
  }

  template <int kPerWord, typename Fill>
  INLINE void FillPanel(int vector, int64_t start, int64_t end, const Fill& fill) {
    Floats words[kLines / kPerWord + kLanes];
    for (int64_t word = start; word < end; word += kLanes) {
      ReadTransposed(first_row_ + vector * kLanes, word, words + (word - start));
    }
    for (int64_t word = start, group = start / weight_.group_words; word < end; ++group) {
      const Floats scales = Column(vector, group);
      const Floats zero_points = weight_.zero_points ? Column(vector, group + factors_.to_zero_points) : Floats{};
      for (const int64_t group_end = std::min(end, (group + 1) * weight_.group_words); word < group_end; ++word) {
        fill((Bits)words[word - start], scales, zero_points, &panel_[(word - start) * kPerWord][vector]);
      }
    }
  }

  // Lane r of words[i] is word `first_word + i` of row `first_row + r`. What lies outside the weight is junk.
  __attribute__((noinline)) void ReadTransposed(int64_t first_row, int64_t first_word, Floats* to) const {
    const int64_t row_words = weight_.row_words, last_row = weight_.num_rows - 1;
    const float* end = weight_.Row(weight_.num_experts, 0);
    const float* from = weight_.Row(run_.expert, std::min(first_row, last_row)) + first_word;
    if (end - from < kLanes * (row_words + 1)) {
      for (int r = 0; r < kLanes; ++r, from += row_words) to[r] = from < end ? LoadBefore(from, end) : Floats{};
      return Transpose<kLanes>(to, to);
    }
    Floats words[kLanes];
    UNROLLED for (int r = 0; r < kLanes; ++r) words[r] = Load(from + r * row_words);
    Transpose<kLanes>(words, to);
  }

  INLINE Floats Column(int vector, int64_t group) const {
    Floats column;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) column[lane] = scales_[vector * kLanes + lane][group];
    return column;
  }

  template <typename Products, typename Add>
  __attribute__((noinline)) void Pass(Inputs x, int64_t first_span, int64_t count, Add add, Prefetcher& shared) {
    Prefetcher ahead = shared;
    for (int64_t token = 0; token < run_.num_tokens; token += kTileTokens<Products>) {
      Tile<Products, kTileTokens<Products>>(token, x, first_span, count, add, ahead);
    }
    shared = ahead;
  }

  template <typename Products, int kTokens, typename Add>
  INLINE void Tile(int64_t token, const Inputs& x, int64_t span, int64_t count, const Add& add, Prefetcher& ahead) {
    if constexpr (kTokens > 1) {
      if (run_.num_tokens - token < kTokens) return Tile<Products, kTokens - 1>(token, x, span, count, add, ahead);
    }
    const float* inputs = x.words + token * x.stride;
    for (int64_t line = 0; line < count; ++span) {
      Floats sums[kTokens][kVectors] = {};
      for (const int64_t end = std::min(line + x.span, count); line < end; ++line) {
        ahead.Advance();
        AddLine<Products, kTokens>(panel_[line], inputs + line, x.stride, sums);
      }
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        UNROLLED for (int v = 0; v < kVectors; ++v) sums_[token + t][v] = add(sums_[token + t][v], sums[t][v], token + t, span, v);
      }
    }
  }

  template <typename Products, int kTokens>
  static INLINE void AddLine(const Floats* line, const float* inputs, int64_t stride, Floats (*sums)[kVectors]) {
    Floats weights[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = InRegister(line[v]);
    UNROLLED for (int t = 0; t < kTokens; ++t) {
      const Floats input = InRegister(SplatBits(inputs + t * stride));
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[t][v] = InRegister(Products::Add(sums[t][v], weights[v], input));
    }
  }

  static INLINE Floats SplatBits(const float* from) {
    uint32_t bits;
    std::memcpy(&bits, from, sizeof bits);
    return (Floats)(Bits{} + bits);
  }

  void Write(float* out) const {
    const int64_t num_rows = weight_.num_rows;
    for (int64_t token = 0; token < run_.num_tokens; ++token) {
      float* to = out + (run_.first_token + token) * num_rows + first_row_;
      if (first_row_ + kTaskRows <= num_rows) {
        UNROLLED for (int v = 0; v < kVectors; ++v) Store(to + v * kLanes, sums_[token][v]);
      } else {
        std::memcpy(to, sums_[token], (num_rows - first_row_) * sizeof(float));
      }
    }
  }

  const Weight& weight_;
  const Run& run_;
  const int64_t first_row_;
  Factors factors_;
  const float* scales_[kTaskRows];
  Floats panel_[kLines][kVectors], sums_[kMaxTokens][kVectors];
};

}  // namespace quantized
