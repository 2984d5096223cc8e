// How each kind of element becomes a float.
//
// Values are read as 32-bit words, a word to a lane. A lane then holds a few neighbouring columns of one row,
// which share a scale. `Element(words, i)` is the value of the i-th. A `Reader` takes fewer instructions: it
// gives `(value + Offset(i)) * Gain(i)`, and the caller makes up for that in the inputs, once for all rows.
// `Pair(words, i)` is elements i and i + kPerWord / 2 as int16, in units of kPairUnit.
#pragma once

#include <cmath>
#include <type_traits>

#include "instructions.h"

namespace quantized {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Floats))));

INLINE Floats ToFloats(Bits integers) { return __builtin_convertvector((Ints)integers, Floats); }

// Element i of each word, moved to the top of it.
template <int kBits>
INLINE Ints AtTop(Bits words, int i) {
  return (Ints)(words << (32 - kBits * (i + 1)));
}

template <int kBits>
INLINE Floats SignedPair(Bits words, int i) {
  return (Floats)((Shorts)(words << (16 - kBits * (i + 1))) >> (16 - kBits));
}

// Never by way of a subnormal float32, which XLA's threads take for zero.
template <int kExponentBits, int kMantissaBits>
INLINE Floats SmallFloat(Bits words, int i) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kSizeBits = kExponentBits + kMantissaBits;
  const Bits bits = (Bits)(AtTop<1 + kSizeBits>(words, i) >> (8 - kExponentBits));
  const Floats normal = (Floats)((bits & ((1 << kSizeBits) - 1) << (23 - kMantissaBits)) + ((127 - kBias) << 23));
  const Floats subnormal = 2 * normal - 2.f / (1 << kBias);  // the smaller just where the exponent is 0
  return (Floats)((Bits)(subnormal < normal ? subnormal : normal) | (bits & 0x80000000));
}

template <typename Format>
struct PlainReader {
  static constexpr bool kGivesSubnormals = false;
  static constexpr float Gain(int) { return 1; }
  static constexpr float Offset(int) { return 0; }

  INLINE void Take(Bits given) { words = (Bits)InRegister((Floats)given); }
  INLINE Floats operator[](int i) const { return Format::Element(words, i); }
  INLINE Floats Finish(Floats sums) const { return sums; }  // of all that it took
  Bits words;
};

struct Int8 {
  static constexpr int kPerWord = 4;
  static constexpr bool kIsInteger = true;
  static INLINE Floats Element(Bits words, int i) { return ToFloats((Bits)(AtTop<8>(words, i) >> 24)); }
  static constexpr float kPairUnit = 1;
  static INLINE Floats Pair(Bits words, int i) { return SignedPair<8>(words, i); }

  // Moves an element to the top of its word, with zeros below.
  struct ShuffleReader : PlainReader<Int8> {
    static constexpr float Gain(int) { return 0x1p24f; }
    INLINE Floats operator[](int i) const {
      return ToFloats(PickBytes(words, (Bits)(LaneNumbers() % kBlockLanes * 4 + i) << 24 | 0x808080));
    }
  };
  using Reader = std::conditional_t<kPicksBytes, ShuffleReader, PlainReader<Int8>>;
};

struct Int4 {
  static constexpr int kPerWord = 8;
  static constexpr bool kIsInteger = true;
  static INLINE Floats Element(Bits words, int i) { return ToFloats((Bits)(AtTop<4>(words, i) >> 28)); }
  static constexpr float kPairUnit = 1;
  static INLINE Floats Pair(Bits words, int i) { return SignedPair<4>(words, i); }

  // With its sign bit flipped, an element is unsigned, and a mask alone takes it out. The last keeps its sign.
  struct Reader : PlainReader<Int4> {
    static constexpr float Gain(int i) { return 1 << 4 * i; }
    static constexpr float Offset(int i) { return i < 7 ? 8 : 0; }

    INLINE void Take(Bits given) { PlainReader::Take(given ^ 0x08888888); }
    INLINE Floats operator[](int i) const { return ToFloats(words & 15u << 4 * i); }
  };
};

struct Fp4 {
  static constexpr int kPerWord = 8;
  static constexpr bool kIsInteger = false;
  static INLINE Floats Element(Bits words, int i) {
    // Where a vector holds all sixteen values, looking one up is a single instruction.
    if constexpr (kLanes == 16) return Pick(SmallFloat<2, 1>((Bits)LaneNumbers(), 0), (Ints)(words >> 4 * i));
    return SmallFloat<2, 1>(words, i);
  }
  static constexpr float kPairUnit = 0.5;
  static INLINE Floats Pair(Bits words, int i) {
    const Bits table = EachBlock({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
    return SignedPair<8>(PickBytes(table, words >> i % 2 * 4 & 0x0f0f0f0f), i / 2);
  }

  // Looks each nibble up as a byte.
  struct TableReader : PlainReader<Fp4> {
    static constexpr float Gain(int i) { return 2 << i / 2 * 8; }
    static constexpr float Offset(int) { return 6; }

    INLINE void Take(Bits given) {
      const Bits table = EachBlock({12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0});
      UNROLLED for (int half = 0; half < 2; ++half) bytes[half] = PickBytes(table, given >> 4 * half & 0x0f0f0f0f);
    }
    INLINE Floats operator[](int i) const { return ToFloats(bytes[i % 2] & 0xffu << i / 2 * 8); }
    Bits bytes[2];
  };
  using Reader = std::conditional_t<kPicksBytes && kLanes < 16, TableReader, PlainReader<Fp4>>;
};

struct Fp8 {
  static constexpr int kPerWord = 4;
  static constexpr bool kIsInteger = false;

  // A NaN spoils its row's products wherever it stands, so one test serves many elements.
  static INLINE Bits MarkNans(Bits words) { return (words & 0x7f7f7f7f) + 0x01010101; }
  static INLINE Floats NanIfMarked(Floats x, Bits marks) { return (marks & 0x80808080) != 0 ? Splat(NAN) : x; }

  static INLINE Floats Element(Bits words, int i) {
    return NanIfMarked(SmallFloat<4, 3>(words, i), i == 0 ? MarkNans(words) : Bits{});
  }

  // In the low end of a float32's exponent, an element is 2^-120 of its value, and a subnormal stays one.
  // The inputs make up for half of that, which leaves them a range of 2^-57 to 2^68.
  struct Reader : PlainReader<Fp8> {
    static constexpr bool kGivesSubnormals = kCanKeepSubnormals;
    static constexpr float Gain(int) { return kGivesSubnormals ? 0x1p-60f : 1; }

    INLINE void Take(Bits given) { PlainReader::Take(given), marks |= MarkNans(words); }
    INLINE Floats operator[](int i) const {
      return kGivesSubnormals ? (Floats)((Bits)(AtTop<8>(words, i) >> 4) & 0x87f00000) : SmallFloat<4, 3>(words, i);
    }
    INLINE Floats Finish(Floats sums) const { return NanIfMarked(sums / Gain(0), marks); }
    Bits marks = {};
  };
};

}  // namespace quantized
