// AVX2 with FMA and F16C: 16 registers of 32 bytes. It is compiled with and without AVX-VNNI.
// vector_types.h explains the vocabulary.

#pragma once

#include <immintrin.h>

#define BFC_VECTOR_BYTES 32
#include "cpu/isa/vector_types.h"

namespace bfc::cpu::BFC_ISA {

// The additions are written in assembly to keep each sum in one register. Given intrinsics, GCC
// moves sums about, and with all 16 registers in use it then spills them.
BFC_INLINE F32 Madd(F32 a, F32 b, F32 c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
BFC_INLINE F64 Madd(F64 a, F64 b, F64 c) {
  asm("vfmadd231pd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

BFC_INLINE F32 Widen(const BF16* p) {
  return F32(U32(_mm256_cvtepu16_epi32(LoadBits<__m128i>(p))) << 16);
}
BFC_INLINE F32 Widen(const F16* p) { return _mm256_cvtph_ps(LoadBits<__m128i>(p)); }
BFC_INLINE F32 Widen(const int8_t* p) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}
BFC_INLINE Halves HighHalves(U32 v) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return Halves(
      _mm_blend_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1), 0b1100));
}
BFC_INLINE Bytes LowBytes(U32 v) {
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  const __m128i joined =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  return LoadBits<Bytes>(&joined);
}
BFC_INLINE Halves ToF16(F32 v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

#define BFC_MASKS
BFC_INLINE U32 LoadFirst(const void* p, int count) {
  const I32 mask = I32{0, 1, 2, 3, 4, 5, 6, 7} < count;
  return U32(_mm256_maskload_epi32(static_cast<const int*>(p), __m256i(mask)));
}
// The masked store takes tens of cycles on AMD's CPUs before Zen 5.
BFC_INLINE void StoreFirst(void* p, U32 v, int count) {
  char *to = static_cast<char*>(p), *from = reinterpret_cast<char*>(&v);
  _Pragma("GCC unroll 4") for (int words = 8; words > 0; words /= 2) {
    if (count & words) __builtin_memcpy(to, from, 4 * words), to += 4 * words, from += 4 * words;
  }
}

BFC_INLINE U32 LookUpBytes(U32 table, U32 indices) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

BFC_INLINE U32 PairProducts(U32 u, U32 s) {
  return U32(_mm256_maddubs_epi16(__m256i(u), __m256i(s)));
}
BFC_INLINE U32 AddPairs(U32 v) { return U32(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1))); }

}  // namespace bfc::cpu::BFC_ISA

#if defined(BFC_HAS_avxvnni)
#include "cpu/isa/vnni.h"
#else
#include "cpu/isa/byte_pairs.h"
#endif
