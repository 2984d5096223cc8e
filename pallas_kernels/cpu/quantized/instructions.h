// The instructions that the compilers' vector extension cannot ask for, by CPU.
#pragma once

#include <array>

#include "../vectors.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace quantized {

// Within each block of 16 bytes, byte i of the result is table[indices[i]], or zero for an index of 0x80.
#if defined(__AVX512BW__)
constexpr bool kPicksBytes = true;
INLINE Bits PickBytes(Bits table, Bits indices) { return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }
#elif defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool kPicksBytes = true;
INLINE Bits PickBytes(Bits table, Bits indices) { return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices); }
#elif defined(__aarch64__)
constexpr bool kPicksBytes = true;
INLINE Bits PickBytes(Bits table, Bits indices) { return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices); }
#else
constexpr bool kPicksBytes = false;
inline Bits PickBytes(Bits, Bits) { __builtin_trap(); }
#endif

INLINE Bits EachBlock(const std::array<int8_t, 16>& bytes) {
  Bits words = {};
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    UNROLLED for (int i = 0; i < 4; ++i) words[lane] |= (bytes[lane % kBlockLanes * 4 + i] & 0xffu) << 8 * i;
  }
  return words;
}

// Lane i is table[indices[i]], for indices below kNearby. It reads up to a vector of the table.
#if defined(__AVX__) && !defined(__AVX512F__)
constexpr int kNearby = kBlockLanes;
INLINE Floats PickNearby(const float* table, Ints indices) {
  return (Floats)_mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(table)), (__m256i)indices);
}
#else
constexpr int kNearby = kLanes;
INLINE Floats PickNearby(const float* table, Ints indices) { return Pick(Load(table), indices); }
#endif

// Ways to multiply and add. In each a lane has 32 bits, and is a float in name.
struct FloatProducts {
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) { return sums + weights * input; }
};

// Two int16 columns at once.
struct PairProducts {
#if defined(__AVX512BW__)
  static constexpr bool kExists = true;
  static INLINE Bits Multiply(Floats a, Floats b) { return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr bool kExists = true;
  static INLINE Bits Multiply(Floats a, Floats b) { return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
  static constexpr bool kExists = false;
  static Bits Multiply(Floats, Floats) { __builtin_trap(); }
#endif
  static INLINE Floats Add(Floats sums, Floats weights, Floats input) {
#if defined(__AVX512VNNI__)
    return (Floats)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)input);
#else
    return (Floats)((Bits)sums + Multiply(weights, input));
#endif
  }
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
  static Floats Add(Floats, Floats, Floats) { __builtin_trap(); }
#endif
};

// XLA's threads take a subnormal float for zero. This says whether one does, and sets it anew.
#if defined(__SSE2__)
constexpr bool kCanKeepSubnormals = true;
inline bool SetZeroesSubnormals(bool zeroes) {
  const unsigned control = _mm_getcsr(), bit = 1 << 6;
  _mm_setcsr(zeroes ? control | bit : control & ~bit);
  return control & bit;
}
#elif defined(__aarch64__)
constexpr bool kCanKeepSubnormals = true;
inline bool SetZeroesSubnormals(bool zeroes) {
  uint64_t control, bit = 1 << 24;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(zeroes ? control | bit : control & ~bit) : "memory");
  return control & bit;
}
#else
constexpr bool kCanKeepSubnormals = false;
inline bool SetZeroesSubnormals(bool) { __builtin_trap(); }
#endif

}  // namespace quantized
