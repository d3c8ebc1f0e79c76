// The integer vocabulary for x86 with VNNI, at any width.

#pragma once

#if defined(BFC_EMULATE_avx512vnni) || defined(BFC_EMULATE_avxvnni)
#include "tests/dot_emulation.h"
#endif

namespace bfc::cpu::BFC_ISA {

// vpdpbusd multiplies unsigned bytes by signed ones. Flipping the top bit adds 128.
using IntX = U32;

BFC_INLINE U32 IntWeights(U32 bytes) { return bytes ^ 0x80808080; }
BFC_INLINE IntX ToIntX(U32 bytes) { return bytes; }
// Given the intrinsic, GCC 12 copies each sum to another register and back.
BFC_INLINE U32 IntMadd(U32 w, IntX x, U32 sums) {
#if defined(BFC_EMULATE_avx512vnni) || defined(BFC_EMULATE_avxvnni)
  sums += DotsOfBytes(w, x);
#elif defined(BFC_HAS_avxvnni)
  // Without the prefix, an assembler picks AVX-512's encoding of the same instruction.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
#endif
  return sums;
}

constexpr int kUnsignedOffset = 128, kNibbleSumBits = 32;

BFC_INLINE U32 NibbleMadd(U32 u, U32 s, U32 sums) { return IntMadd(u, s, sums); }
BFC_INLINE U32 NibbleTotals(U32 sums) { return sums; }

}  // namespace bfc::cpu::BFC_ISA
