// AVX2 with FMA and F16C: 16 registers of 32 bytes. vector_types.h explains the vocabulary.

#pragma once

#include <immintrin.h>

#define BFC_VECTOR_BYTES 32
#include "cpu/isa/vector_types.h"

namespace bfc::cpu::BFC_ISA {

constexpr const char* kName = "avx2";

// Twelve sums hide the latency of two FMA pipes, and leave four registers for operands.
constexpr Tile kOuterTile = {6, 2};
constexpr Tile kDotTile = {4, 3};
constexpr Tile kPanelTile = {5, 2};
// An integer multiply-add takes two instructions, and a register between them.
constexpr Tile kIntDotTile = {4, 2};
constexpr Tile kIntPanelTile = {4, 2};

BFC_INLINE F32 Madd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
BFC_INLINE F64 Madd(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }

BFC_INLINE F32 Widen(const BF16* p) {
  // The broadcast is free in the load unit, which leaves one shuffle and no shift.
  const __m256i to_high_halves =
      _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                       -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return F32(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LoadBits<__m128i>(p)), to_high_halves));
}
BFC_INLINE F32 Widen(const F16* p) { return _mm256_cvtph_ps(LoadBits<__m128i>(p)); }
BFC_INLINE F32 Widen(const int8_t* p) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}
BFC_INLINE Halves ToF16(F32 v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

// vpmaddubsw saturates, so exact products of any two int8 values go through int16.
constexpr int kIntDepth = 2;
constexpr int kWeightOffset = 0;

BFC_INLINE U32 LoadAlongDepth(const int8_t* p) {
  return U32(_mm256_cvtepi8_epi16(LoadBits<__m128i>(p)));
}
BFC_INLINE U32 LoadAcrossRows(const int8_t* p, int64_t step) {
  const __m128i first = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p));
  const __m128i second = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p + step));
  return U32(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(first, second)));
}
BFC_INLINE U32 IntMadd(U32 w, U32 x, U32 sums) {
  return sums + U32(_mm256_madd_epi16(__m256i(w), __m256i(x)));
}

BFC_INLINE U32 NibbleTotals(U32 sums) { return IntMadd(sums, U32(_mm256_set1_epi16(1)), U32{}); }
// Eight steps of 2 * 15 * 127 fit in int16.
BFC_INLINE U32 NibbleMadd(U32 w, U32 x, U32 sums) {
  return U32(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}
// Moving w's sign to x is exact because x is never -128, and 2 * 128 * 127 fits in int16.
BFC_INLINE U32 ByteMadd(U32 w, U32 x, U32 sums) {
  const __m256i signed_x = _mm256_sign_epi8(__m256i(x), __m256i(w));
  return sums + NibbleTotals(U32(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), signed_x)));
}

}  // namespace bfc::cpu::BFC_ISA
