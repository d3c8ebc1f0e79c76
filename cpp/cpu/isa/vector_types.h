// The vector types, for the width that an instruction set's header has chosen. They are the
// compiler's own vectors, so arithmetic, shifts, comparisons and `?:` work on them lane by lane.
//
// Such a header defines `BFC_VECTOR_BYTES`, includes this, and then provides:
//
//   Madd(a, b, c)          a * b + c on F32 and F64
//   Widen(p)               an F32 from BF16, F16 or int8_t elements
//   HighHalves(v)          the top 16 bits of each lane of a U32
//   LowBytes(v)            the bottom 8 bits of each lane of a U32
//   ToF16(v)               F32 rounded to the bits of float16
//   LookUpBytes(table, i)  each byte of i, from 0 to 15, picks one of the table's nearest 16 bytes
//   SplatQuarter(p)        with 64-byte vectors only: a U32 of four copies of 16 bytes
//   PairMadd(a, b, sums)   with BF16 only: adds the dot product of each lane's two bfloat16 values
//   LoadFirst(p, count)    with BFC_MASKS only: a U32 of `count` words and then zeros, which
//   touches
//                          no other memory. StoreFirst(p, v, count) is its inverse.
//
// For exact int8, a 32-bit lane holds four consecutive bytes along the depth.
//
//   IntWeights(bytes)      weights in the form that the hardware multiplies
//   IntX, ToIntX(bytes)    likewise x, as one U32 or as a TwoParts. Zeros stay zeros.
//   IntMadd(w, x, sums)    adds each lane's dot product to its sum, wrapping around. It may add an
//                          excess too that depends on x alone, which zero weights then reveal.
//
// With 4-bit weights, one side of each product is small, and so is cheaper to add up.
//
//   NibbleMadd(u, s, sums) adds each lane's dot product, for up to 8 steps, to any form of sums.
//                          s is signed, and u is unsigned if kUnsignedOffset is not zero.
//   NibbleTotals(sums)     that form as int32
//   kNibbleSumBits         how wide that form is, 16 or 32. Wider codes take 16 bits in fewer
//                          steps.
//   kUnsignedOffset        what to add to a signed byte so that it can be u: 128 or 0

#pragma once

#include <cstdint>

#define BFC_INLINE inline __attribute__((always_inline))
#define BFC_INLINE_LAMBDA __attribute__((always_inline))

namespace bfc::cpu::BFC_ISA {

constexpr int kVectorBytes = BFC_VECTOR_BYTES;

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

using F32 = Vector<float>;
using F64 = Vector<double>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t>;
using U16 = Vector<uint16_t>;
using U8 = Vector<uint8_t>;
using Halves = Vector<uint16_t, kVectorBytes / 2>;  // as many lanes as F32
using Bytes = Vector<int8_t, kVectorBytes / 4>;     // likewise

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

struct TwoParts {
  U32 first, second;
};

template <class V>
BFC_INLINE V LoadBits(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
BFC_INLINE void StoreBits(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The signed integer in kBits bits of each word, from bit `shift` on. A set that has a quicker way
// specializes this, and the next.
template <int kBits>
BFC_INLINE F32 SignedField(U32 words, int shift) {
  const I32 on_top = I32(words << (32 - kBits - shift));
  return __builtin_convertvector(on_top >> (32 - kBits), F32);
}

// The unsigned integer there, less half of its range. Under the right exponent its lowest bit is
// worth 1, so it needs no conversion, and within the low half of a word no shift.
template <int kBits>
BFC_INLINE F32 BiasedField(U32 words, int shift) {
  const int low = shift % 16;
  const uint32_t exponent = (127u + 23 - low) << 23;
  const U32 bits = (words >> (shift - low) & ((1u << kBits) - 1) << low) | exponent;
  return F32(bits) - static_cast<float>((1 << (23 - low)) + (1 << (kBits - 1)));
}

// The low four bits of each lane pick one of the table's floats. Only 16-lane vectors have it.
F32 LookUpFloats(F32 table, U32 indices);

// Stops the compiler from reloading a value for each use, which would make loads the bottleneck.
template <class V>
BFC_INLINE V InRegister(V v) {
#if defined(__x86_64__) && !defined(BFC_EMULATE_avx512bw)
  asm("" : "+v"(v));
#endif
  return v;
}
// Only the second part has to be in a register on x86, which leaves more of them for sums.
BFC_INLINE TwoParts InRegister(TwoParts v) { return {v.first, InRegister(v.second)}; }

}  // namespace bfc::cpu::BFC_ISA
