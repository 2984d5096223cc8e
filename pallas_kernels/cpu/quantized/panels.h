// The product of a quantised weight with many tokens. Arithmetic is the limit, so a panel of the weight is
// decoded once into the first-level cache, a row to a lane, and all tokens pass it.
#pragma once

#if defined(__x86_64__) && (defined(__AVX512VNNI__) || defined(__AVXVNNI__) && !defined(__AVX512F__))
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#include "formats.h"
#include "weight.h"

namespace quantized {

// What a panel holds and how it is multiplied. Either way a lane has 32 bits, and is a float in name.
struct FloatProducts {
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) { return sums + weights * input; }
};

// Four int8 columns at once. x86 wants one side unsigned, so there the weights are raised by kOffset.
struct Int8Products {
#if defined(__AVX512VNNI__)
  static constexpr int kExists = true, kOffset = 128;
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) {
    return (Floats)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)input);
  }
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  static constexpr int kExists = true, kOffset = 128;
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) {
    return (Floats)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)input);
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kExists = true, kOffset = 0;
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) {
    return (Floats)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)input);
  }
#else
  static constexpr int kExists = false, kOffset = 0;
  static Floats Add(Floats sums, Floats weights, Floats input);
#endif
};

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
    Sweep<FloatProducts, kPerWord>(x, [&](const Floats* words, int64_t first, int count, int vector, Floats* to) {
      for (int64_t word = first, group = first / weight_.group_words; word < first + count; ++group) {
        const int64_t end = std::min(first + count, (group + 1) * weight_.group_words);
        const Floats scales = Column(vector, group);
        const Floats zero_points = weight_.zero_points ? Column(vector, group + factors_.to_zero_points) : Floats{};
        for (; word < end; ++word, ++words, to += kPerWord * kVectors) {
          if (weight_.zero_points) {
            UNROLLED for (int i = 0; i < kPerWord; ++i) {
              to[i * kVectors] = (Format::Element((Bits)*words, i) - zero_points) * scales;
            }
          } else {
            UNROLLED for (int i = 0; i < kPerWord; ++i) to[i * kVectors] = Format::Element((Bits)*words, i) * scales;
          }
        }
      }
    });
    Write(out);
  }

  // Of int8 weights with one scale to a row, and int8 inputs with the sum of each token's.
  void MultiplyIntegers(const float* x, const int32_t* input_sums, float* out) {
    if constexpr (Int8Products::kExists) {
      Sweep<Int8Products, 1>(x, [](const Floats* words, int64_t, int count, int, Floats* to) {
        for (int i = 0; i < count; ++i) to[i * kVectors] = (Floats)((Bits)words[i] ^ Int8Products::kOffset * 0x01010101u);
      });
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats scales = Column(vector, 0);
        for (int64_t token = 0; token < run_.num_tokens; ++token) {
          const uint32_t excess = Int8Products::kOffset * static_cast<uint32_t>(input_sums[run_.first_token + token]);
          Floats& sums = sums_[token][vector];
          sums = __builtin_convertvector((Ints)((Bits)sums - excess), Floats) * scales;
        }
      }
      Write(out);
    }
  }

 private:
  static constexpr int kVectors = kTaskRows / kLanes, kTileTokens = kRegisters / 4;  // a tile fills the registers
  static constexpr int kDepth = 128;

  // `fill(words, first, count, vector, to)` turns some words of each of a vector's rows into kPerWord lines each.
  template <typename Products, int kPerWord, typename Fill>
  INLINE void Sweep(const float* x, const Fill& fill) {
    const int64_t row_words = weight_.row_words, depth = row_words * kPerWord;
    // The next task's rows are prefetched evenly over all passes, so that memory and arithmetic work at once.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(weight_.Row(run_.expert, first_row_)) + kTaskRows * row_words * 4,
                     static_cast<uintptr_t>(CeilDiv(kTaskRows * 4, kPerWord * CeilDiv(run_.num_tokens, kTileTokens)))};
    std::memset(sums_, 0, run_.num_tokens * sizeof sums_[0]);
    for (int64_t start = 0; start < row_words; start += kDepth / kPerWord) {
      const int64_t end = std::min<int64_t>(start + kDepth / kPerWord, row_words);
      for (int vector = 0; vector < kVectors; ++vector) {
        for (int64_t word = start; word < end; word += kLanes) {
          Floats words[kLanes];
          ReadTransposed(first_row_ + vector * kLanes, word, words);
          fill(words, word, std::min<int64_t>(kLanes, end - word), vector, &panel_[(word - start) * kPerWord][vector]);
        }
      }
      Pass<Products>(x + run_.first_token * depth + start * kPerWord, depth, (end - start) * kPerWord, ahead);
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

  template <typename Products>
  __attribute__((noinline)) void Pass(const float* x, int64_t depth, int64_t count, Prefetcher& ahead) {
    for (int64_t token = 0; token < run_.num_tokens; token += kTileTokens) {
      Tile<Products, kTileTokens>(token, x + token * depth, depth, count, ahead);
    }
  }

  template <typename Products, int kTokens>
  INLINE void Tile(int64_t token, const float* x, int64_t depth, int64_t count, Prefetcher& shared) {
    if constexpr (kTokens > 1) {
      if (run_.num_tokens - token < kTokens) return Tile<Products, kTokens - 1>(token, x, depth, count, shared);
    }
    Prefetcher ahead = shared;
    Floats sums[kTokens * kVectors] = {};
    for (int64_t i = 0; i < count; ++i) {
      ahead.Advance();
      Floats weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = InRegister(panel_[i][v]);
      UNROLLED for (int t = 0; t < kTokens; ++t) {
        const Floats input = InRegister(SplatBits(x + t * depth + i));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[t * kVectors + v] = Products::Add(sums[t * kVectors + v], weights[v], input);
        }
      }
    }
    shared = ahead;
    UNROLLED for (int i = 0; i < kTokens * kVectors; ++i) {
      Floats& total = sums_[token + i / kVectors][i % kVectors];
      total = std::is_same_v<Products, FloatProducts> ? total + sums[i] : (Floats)((Bits)total + (Bits)sums[i]);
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
  Floats panel_[kDepth][kVectors], sums_[kMaxTokens][kVectors];
};

}  // namespace quantized
