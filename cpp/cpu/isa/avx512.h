// AVX-512: 32 registers of 64 bytes. It is compiled with and without VNNI and BF16. vector_types.h
// explains the vocabulary.

#pragma once

#if defined(BFC_EMULATE_avx512bw)
#include "tests/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

#define BFC_VECTOR_BYTES 64
#include "cpu/isa/vector_types.h"

#if defined(BFC_EMULATE_avx512bf16)
#include "tests/dot_emulation.h"
#endif

namespace bfc::cpu::BFC_ISA {

BFC_INLINE F32 Madd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
BFC_INLINE F64 Madd(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }

// These use the masked forms with every lane set, which are the same instructions. GCC 12 wrongly
// warns that the plain forms read an uninitialized value.
constexpr uint16_t kAllLanes = 0xffff;

BFC_INLINE F32 Widen(const BF16* p) {
  return F32(U32(_mm512_maskz_cvtepu16_epi32(kAllLanes, LoadBits<__m256i>(p))) << 16);
}
BFC_INLINE F32 Widen(const F16* p) {
  return _mm512_maskz_cvtph_ps(kAllLanes, LoadBits<__m256i>(p));
}
BFC_INLINE F32 Widen(const int8_t* p) {
  return __builtin_convertvector(I32(_mm512_maskz_cvtepi8_epi32(kAllLanes, LoadBits<__m128i>(p))),
                                 F32);
}
BFC_INLINE Halves HighHalves(U32 v) { return __builtin_convertvector(v >> 16, Halves); }
BFC_INLINE Bytes LowBytes(U32 v) { return __builtin_convertvector(v, Bytes); }
BFC_INLINE Halves ToF16(F32 v) {
  return Halves(_mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT));
}
BFC_INLINE U32 SplatQuarter(const void* p) {
  return U32(_mm512_maskz_broadcast_i32x4(kAllLanes, LoadBits<__m128i>(p)));
}

#if !defined(BFC_EMULATE_avx512bw)
#define BFC_MASKS
BFC_INLINE U32 LoadFirst(const void* p, int count) {
  return U32(_mm512_maskz_loadu_epi32((1u << count) - 1, p));
}
BFC_INLINE void StoreFirst(void* p, U32 v, int count) {
  _mm512_mask_storeu_epi32(p, (1u << count) - 1, __m512i(v));
}
#endif

BFC_INLINE U32 LookUpBytes(U32 table, U32 indices) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
BFC_INLINE F32 LookUpFloats(F32 table, U32 indices) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(indices), table);
}

template <>
BFC_INLINE F32 SignedField<4>(U32 words, int shift) {
  return LookUpFloats(F32{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}, words >> shift);
}
// One vpternlogd masks a byte, adds 128, and puts it under an exponent at which its lowest bit is
// worth 1. The top byte needs only a shift.
template <>
BFC_INLINE F32 SignedField<8>(U32 words, int shift) {
  if (shift == 24) return __builtin_convertvector(I32(words) >> 24, F32);
  if (shift == 8) return F32((words & 0xff00) ^ 0x47008000) - (0x1p15f + 128);
  return F32((words >> shift & 0xff) ^ 0x4b000080) - (0x1p23f + 128);
}
// A permutation of two vectors looks at the low five bits alone.
template <>
BFC_INLINE F32 BiasedField<5>(U32 words, int shift) {
  constexpr F32 kUpper = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutex2var_ps(kUpper - 16, __m512i(words >> shift), kUpper);
}

#if defined(BFC_HAS_avx512bf16)
BFC_INLINE F32 PairMadd(F32 a, F32 b, F32 sums) {
#if defined(BFC_EMULATE_avx512bf16)
  return DotsOfPairs(a, b, sums);
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#endif
}
#endif

BFC_INLINE U32 PairProducts(U32 u, U32 s) {
  return U32(_mm512_maddubs_epi16(__m512i(u), __m512i(s)));
}
BFC_INLINE U32 AddPairs(U32 v) { return U32(_mm512_madd_epi16(__m512i(v), __m512i(I16{} + 1))); }

}  // namespace bfc::cpu::BFC_ISA

#if defined(BFC_HAS_avx512vnni)
#include "cpu/isa/vnni.h"
#else
#include "cpu/isa/byte_pairs.h"
#endif
