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
Bits PickBytes(Bits table, Bits indices);
#endif

INLINE Bits EachBlock(const std::array<uint8_t, 16>& bytes) {
  Bits words;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    const int first = lane % kBlockLanes * 4;
    words[lane] = bytes[first] | bytes[first + 1] << 8 | bytes[first + 2] << 16 | bytes[first + 3] << 24;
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
bool SetZeroesSubnormals(bool zeroes);
#endif

}  // namespace quantized
