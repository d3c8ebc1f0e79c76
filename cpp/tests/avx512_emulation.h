// The AVX-512 intrinsics that isa/avx512.h uses, on a CPU with AVX2. For tests only.
//
// The arithmetic comes from SIMDe. Debian 12's version lacks the conversions, so they are done here
// as AVX2's conversion of each half.

#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>

#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_fmadd_pd simde_mm512_fmadd_pd
#define _mm512_maskz_broadcast_i32x4 simde_mm512_maskz_broadcast_i32x4
#define _mm512_maskz_permutexvar_ps simde_mm512_maskz_permutexvar_ps
#define _mm512_permutex2var_ps simde_mm512_permutex2var_ps
#define _mm512_shuffle_epi8(a, b) simde_mm512_shuffle_epi8(simde__m512i(a), simde__m512i(b))
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(simde__m512i(a), simde__m512i(b))
#define _mm512_maddubs_epi16(a, b) simde_mm512_maddubs_epi16(simde__m512i(a), simde__m512i(b))

namespace bfc::cpu::BFC_ISA {

// Converts each half of `from`. Masks that leave lanes out are not emulated.
template <class To, int kMask, class From, class Convert>
inline To ConvertHalves(From from, Convert convert) {
  static_assert(kMask == 0xffff);
  To to;
  for (int half = 0; half < 2; ++half) {
    union {
      __m128i integers;
      __m256 floats;
    } part = {};
    __builtin_memcpy(&part, reinterpret_cast<char*>(&from) + half * sizeof from / 2,
                     sizeof from / 2);
    const auto converted = convert(part);
    static_assert(2 * sizeof converted == sizeof to);
    __builtin_memcpy(reinterpret_cast<char*>(&to) + half * sizeof converted, &converted,
                     sizeof converted);
  }
  return to;
}

}  // namespace bfc::cpu::BFC_ISA

#define BFC_HALVES(To, mask, v, conversion) \
  ConvertHalves<To, mask>(v, [](auto half) { return conversion; })

#define _mm512_maskz_cvtepi8_epi32(mask, v) \
  BFC_HALVES(I32, mask, v, _mm256_cvtepi8_epi32(half.integers))
#define _mm512_maskz_cvtepu16_epi32(mask, v) \
  BFC_HALVES(I32, mask, v, _mm256_cvtepu16_epi32(half.integers))
#define _mm512_maskz_cvtph_ps(mask, v) BFC_HALVES(F32, mask, v, _mm256_cvtph_ps(half.integers))
#undef _mm512_maskz_cvtps_ph  // GCC has it as a macro when it does not optimize
#define _mm512_maskz_cvtps_ph(mask, v, rounding) \
  BFC_HALVES(Halves, mask, v, _mm256_cvtps_ph(half.floats, rounding))
