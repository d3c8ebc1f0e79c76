// The one VNNI intrinsic that isa/avx512.h uses, from SIMDe. For tests only.

#pragma once

#include <simde/x86/avx512/dpbusd.h>

namespace bfc::cpu::BFC_ISA {

// The kernels use it hundreds of times. Inlined and sanitized, it would take minutes to compile.
__attribute__((noinline, optimize("O2"), no_sanitize("address", "undefined"))) inline simde__m512i
DotsOfBytes(simde__m512i u, simde__m512i s) {
  return simde_mm512_dpbusd_epi32(simde__m512i{}, u, s);
}

}  // namespace bfc::cpu::BFC_ISA

// The hardware's sums wrap around. SIMDe's are signed and must not, so they start from zero.
#define _mm512_dpbusd_epi32(sums, u, s) \
  (U32(sums) + U32(DotsOfBytes(simde__m512i(u), simde__m512i(s))))
