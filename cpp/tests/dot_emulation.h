// x86's instructions for dot products, as plain loops at any width. For tests only.

#pragma once

// The kernels use them hundreds of times. Inlined and sanitized, they would take minutes to
// compile.
#define BFC_OUT_OF_LINE \
  __attribute__((noinline, optimize("O2"), no_sanitize("address", "undefined"))) inline

namespace bfc::cpu::BFC_ISA {

// What vpdpbusd adds to its sums.
BFC_OUT_OF_LINE U32 DotsOfBytes(U32 u, U32 s) {
  I32 dots = {};
  for (int shift = 0; shift < 32; shift += 8) {
    dots += I32(u >> shift & 0xff) * (I32(s << (24 - shift)) >> 24);
  }
  return U32(dots);
}

// vdpbf16ps. It adds the upper pair's product first, and takes every subnormal for zero.
BFC_OUT_OF_LINE F32 DotsOfPairs(F32 a, F32 b, F32 sums) {
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) {
    for (int shift = 0; shift < 32; shift += 16) {
      const uint32_t bits[] = {U32(a)[lane] << shift & 0xffff0000,
                               U32(b)[lane] << shift & 0xffff0000, U32(sums)[lane]};
      float terms[3];
      __builtin_memcpy(terms, bits, sizeof terms);
      for (float& term : terms) term = __builtin_fabsf(term) < 0x1p-126f ? 0 : term;
      const float sum = __builtin_fmaf(terms[0], terms[1], terms[2]);
      sums[lane] = __builtin_fabsf(sum) < 0x1p-126f ? 0 : sum;
    }
  }
  return sums;
}

}  // namespace bfc::cpu::BFC_ISA
