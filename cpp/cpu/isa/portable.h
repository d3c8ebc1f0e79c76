// Any CPU: the compiler maps 16-byte vectors to what the target's baseline has, such as SSE2.
// vector_types.h explains the vocabulary.

#pragma once

#define BFC_VECTOR_BYTES 16
#include "cpu/isa/vector_types.h"

namespace bfc::cpu::BFC_ISA {

BFC_INLINE F32 Madd(F32 a, F32 b, F32 c) { return a * b + c; }
BFC_INLINE F64 Madd(F64 a, F64 b, F64 c) { return a * b + c; }

BFC_INLINE U32 LoadHalves(const void* p) {
  return __builtin_convertvector(LoadBits<Halves>(p), U32);
}

BFC_INLINE F32 Widen(const BF16* p) { return F32(LoadHalves(p) << 16); }
BFC_INLINE F32 Widen(const int8_t* p) {
  return __builtin_convertvector(__builtin_convertvector(LoadBits<Bytes>(p), I32), F32);
}

// XLA's threads flush subnormal float32 values to zero, so neither conversion goes through one.
constexpr int32_t kRebias = (127 - 15) << 23;

BFC_INLINE F32 Widen(const F16* p) {
  const U32 bits = LoadHalves(p);
  const I32 magnitude = I32(bits & 0x7fff), normal = (magnitude << 13) + kRebias;
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  const I32 value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias;
  return F32(U32(value) | (bits & 0x8000) << 16);
}

BFC_INLINE Halves HighHalves(U32 v) { return __builtin_convertvector(v >> 16, Halves); }
BFC_INLINE Bytes LowBytes(U32 v) { return __builtin_convertvector(v, Bytes); }
BFC_INLINE Halves ToF16(F32 v) {
  const U32 magnitude = U32(v) & 0x7fffffff;
  const F32 size = F32(magnitude);
  const U32 normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the sum does the rounding.
  const U32 subnormal = U32(size + 0.5f) & 0x7ff;
  const U32 beyond = size == size ? U32{} + 0x7c00 : U32{} + 0x7e00;
  const U32 value = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(value | (U32(v) >> 16 & 0x8000), Halves);
}

// A baseline CPU may have no shuffle of bytes, but it can compare and select them all at once.
BFC_INLINE U32 LookUpBytes(U32 table, U32 indices) {
  U8 values = {};
  _Pragma("GCC unroll 16") for (uint8_t i = 0; i < 16; ++i) {
    values |= U8(U8(indices) == i) & U8(table)[i];
  }
  return U32(values);
}

// The product of two int8 values fits in int16, where even baseline CPUs can multiply vectors.
// So x is kept as its even and its odd bytes, widened.
using IntX = TwoParts;

BFC_INLINE U32 IntWeights(U32 bytes) { return bytes; }
BFC_INLINE IntX ToIntX(U32 bytes) { return {U32(I16(U16(bytes) << 8) >> 8), U32(I16(bytes) >> 8)}; }
BFC_INLINE U32 AddPairs(U16 v) { return U32((I32(U32(v) << 16) >> 16) + (I32(v) >> 16)); }
BFC_INLINE U32 IntMadd(U32 w, IntX x, U32 sums) {
  const auto [even, odd] = ToIntX(w);
  return sums + AddPairs(U16(even) * U16(x.first)) + AddPairs(U16(odd) * U16(x.second));
}

constexpr int kUnsignedOffset = 128, kNibbleSumBits = 16;

BFC_INLINE U32 NibbleMadd(U32 u, U32 s, U32 sums) {
  const auto [even, odd] = ToIntX(s);
  return U32(U16(sums) + (U16(u) & 0xff) * U16(even) + (U16(u) >> 8) * U16(odd));
}
BFC_INLINE U32 NibbleTotals(U32 sums) { return AddPairs(U16(sums)); }

}  // namespace bfc::cpu::BFC_ISA
