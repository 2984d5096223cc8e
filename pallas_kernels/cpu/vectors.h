// The widest vectors of the CPU that this is compiled for, in the vector extension of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kCacheLine = 64;

template <typename T>
struct Lanes {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));
};
using Floats = Lanes<float>::Vector;
using Ints = Lanes<int32_t>::Vector;
using Bits = Lanes<uint32_t>::Vector;

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

INLINE Floats Splat(float x) { return x - Floats{}; }

template <typename T, int... kLane>
INLINE Ints Widen(const T* from, std::integer_sequence<int, kLane...>) {
  return Ints{static_cast<int32_t>(from[kLane])...};
}
// Lane by lane, which GCC makes one instruction of where __builtin_convertvector takes several or dozens.
template <typename T>
INLINE Ints Widen(const T* from) {
  return Widen(from, std::make_integer_sequence<int, kLanes>());
}

INLINE Floats Load(const float* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
INLINE Floats Load(const int8_t* from) { return __builtin_convertvector(Widen(from), Floats); }
INLINE Floats Load(const BFloat16* from) { return (Floats)((Bits)Widen(from) << 16); }
INLINE Floats Load(const Float16* from) {
  Bits half = (Bits)Widen(from), size = half & 0x7fff;
  Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  Bits rebiased = (size << 13) + ((127 - 15) << 23), not_finite = rebiased | 0x7f800000;
  return (Floats)((half ^ size) << 16 | (size < 0x400 ? subnormal : size < 0x7c00 ? rebiased : not_finite));
}

INLINE void Store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// Without this, GCC loads a vector anew for each product that uses it.
INLINE Floats InRegister(Floats vector) {
#if defined(__x86_64__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Any address will do: a prefetch never faults.
INLINE void Prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

// Asks for the next `stride` bytes of memory each time.
struct Prefetcher {
  uintptr_t address, stride;

  INLINE void Advance() {
    uintptr_t offset = 0;
    do {
      Prefetch(address + offset);
    } while (__builtin_expect((offset += kCacheLine) < stride, 0));
    address += stride;
  }
};

// A shuffle is cheap if it moves lanes within blocks of 128 bits, or else whole blocks.
constexpr int kBlockLanes = 4;

// Every second unit of `a` and then of `b`, starting with unit `kFirst`. Each span of lanes is done apart.
template <int kFirst, int kUnit, int kSpan, int... kLane>
INLINE Floats Alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    const int place = (lane % kSpan / kUnit * 2 + kFirst) * kUnit + lane % kUnit;
    return place / kSpan * kLanes + lane / kSpan * kSpan + place % kSpan;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(kLane)...});
#endif
}
template <int kFirst, int kUnit = 1, int kSpan = kLanes>
INLINE Floats Alternate(Floats a, Floats b) {
  return Alternate<kFirst, kUnit, kSpan>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Afterwards vectors[i] holds units i, i + kCount, i + 2 * kCount and so on.
template <int kCount, int kUnit, int kSpan = kLanes>
INLINE void Deinterleave(Floats* vectors) {
  UNROLLED for (int width = 1; width < kCount; width *= 2) {
    Floats next[kCount];
    UNROLLED for (int i = 0; i < kCount / 2; ++i) {
      next[i] = Alternate<0, kUnit, kSpan>(vectors[2 * i], vectors[2 * i + 1]);
      next[i + kCount / 2] = Alternate<1, kUnit, kSpan>(vectors[2 * i], vectors[2 * i + 1]);
    }
    UNROLLED for (int i = 0; i < kCount; ++i) vectors[i] = next[i];
  }
}

// Lane j of to[i] is element `j * kCount + i` of the vectors end to end. With kLanes of them, it transposes.
template <int kCount>
INLINE void Transpose(const Floats* vectors, Floats* to) {
  constexpr int kBlocks = kLanes / kBlockLanes, kPerRow = kCount / kBlockLanes;
  Floats blocks[kCount];
  UNROLLED for (int i = 0; i < kCount; ++i) blocks[i] = vectors[i / kBlocks + i % kBlocks * (kCount / kBlocks)];
  UNROLLED for (int i = 0; i < kCount; i += kBlocks) Deinterleave<kBlocks, kBlockLanes>(blocks + i);
  UNROLLED for (int part = 0; part < kPerRow; ++part) {
    Floats square[kBlockLanes];
    UNROLLED for (int i = 0; i < kBlockLanes; ++i) square[i] = blocks[i * kPerRow + part];
    Deinterleave<kBlockLanes, 1, kBlockLanes>(square);
    UNROLLED for (int i = 0; i < kBlockLanes; ++i) to[part * kBlockLanes + i] = square[i];
  }
}

INLINE Ints LaneNumbers() {
  Ints lanes;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Lane i of the result is table[indices[i] % kLanes].
INLINE Floats Pick(Floats table, Ints indices) {
#ifdef __clang__
  Floats picked;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) picked[lane] = table[indices[lane] & (kLanes - 1)];
  return picked;
#else
  return __builtin_shuffle(table, indices);
#endif
}

// Lane i of the result is the sum of vectors[i], added in the same order for every i and kCount.
template <int kCount, int kWidth = kLanes>
INLINE Floats SumEach(const Floats* vectors) {
  if constexpr (kWidth == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kWidth / 2;
    Floats a = SumEach<(kCount < kHalf ? kCount : kHalf), kHalf>(vectors), b = a;
    if constexpr (kCount > kHalf) b = SumEach<kCount - kHalf, kHalf>(vectors + kHalf);
    constexpr int kUnit = kWidth > kBlockLanes ? kBlockLanes : 1, kSpan = kUnit > 1 ? kLanes : kBlockLanes;
    return Alternate<0, kUnit, kSpan>(a, b) + Alternate<1, kUnit, kSpan>(a, b);
  }
}

INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

INLINE float MaxLane(Floats x) {
  UNROLLED for (int width = kLanes; width > 1; width /= 2) x = Max(Alternate<0>(x, x), Alternate<1>(x, x));
  return x[0];
}

// e^x for x <= 0, as 2^n e^r with a Taylor series for e^r. A NaN stays one.
INLINE Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  // ln 2 in two parts, of which n times the first is exact.
  Floats r = x - n * 0x1.62e4p-1f - n * 1.42860682e-6f;
  Floats series = Splat(1.f / 5040);
  UNROLLED for (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = series * r + 1 / factorial;
  return x < -87.f ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}
