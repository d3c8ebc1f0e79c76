// Functions of float32 vectors for row programs, over their whole range. Each is within a few
// rounding errors of the true value, and passes NaN on.

#pragma once

#include "cpu/kernels/activations.h"

namespace bfc::cpu::BFC_ISA {

BFC_INLINE F32 Abs(F32 x) { return F32(U32(x) & INT32_MAX); }
BFC_INLINE F32 WithSignOf(F32 x, F32 size) { return F32(U32(size) | (U32(x) & 0x80000000)); }

// The coefficients start with that of the highest power.
template <int kCount>
BFC_INLINE F32 Polynomial(F32 x, const float (&coefficients)[kCount]) {
  F32 sum = Splat(coefficients[0]);
  BFC_UNROLL for (int i = 1; i < kCount; ++i) sum = Madd(sum, x, Splat(coefficients[i]));
  return sum;
}

// With -fno-math-errno, compilers make one instruction of this loop.
BFC_INLINE F32 Sqrt(F32 x) {
  F32 root = {};
  BFC_UNROLL for (int i = 0; i < kLanes<float>; ++i) root[i] = __builtin_sqrtf(x[i]);
  return root;
}

// `Exp` stops short of both ends of the range, so there x moves 8 towards zero, which is exact.
// What would be subnormal is zero, as it is in XLA. A masked score must count for exactly nothing.
BFC_INLINE F32 FullExp(F32 x) {
  constexpr float kEToThe8 = 2980.957987f, kLogOfSmallest = -87.33654f;
  const auto is_far = Abs(x) > 72;
  const F32 factor = is_far ? (x > 0 ? Splat(kEToThe8) : Splat(1 / kEToThe8)) : Splat(1.f);
  const F32 near = Exp<float>(is_far ? x - WithSignOf(x, Splat(8.f)) : x);
  return near * (x < kLogOfSmallest ? F32{} : factor);
}

BFC_INLINE F32 Logistic(F32 x) { return 1 / (1 + Exp<float>(-x)); }

// The polynomials below are least-squares fits of the relative error at Chebyshev nodes.

// Near zero the difference in the usual formula would cancel.
BFC_INLINE F32 Tanh(F32 x) {
  constexpr float kOverX[] = {-0.00565235503f, 0.020583488f,  -0.0537184849f,
                              0.133310914f,    -0.333332598f, 1};
  const F32 far = WithSignOf(x, 1 - 2 / (Exp<float>(2 * Abs(x)) + 1));
  return Abs(x) < 0.625f ? x * Polynomial(x * x, kOverX) : far;
}

// For x > 0, erfc(x) e^(x^2) is nearly proportional to this t. Values below 1e-36 become zero.
BFC_INLINE F32 Erfc(F32 x) {
  constexpr float kOverT[] = {0.061858803f,  -0.288880616f, 0.435596436f,
                              -0.233074412f, 0.276263773f,  0.120415039f,
                              0.205595672f,  0.210609436f,  0.21161589f};
  const F32 t = 1 / Madd(Abs(x), Splat(0.375f), Splat(1.f));
  const F32 tail = Abs(x) > 8.94f ? F32{} : t * Polynomial(t, kOverT) * Exp<float>(-x * x);
  return x < 0 ? 2 - tail : tail;
}

BFC_INLINE F32 Erf(F32 x) {
  constexpr float kOverX[] = {7.84725926e-05f, -0.000800818903f, 0.00518809911f, -0.0268536918f,
                              0.112835824f,    -0.37612626f,     1.12837911f};
  return Abs(x) < 1 ? x * Polynomial(x * x, kOverX) : WithSignOf(x, 1 - Erfc(Abs(x)));
}

}  // namespace bfc::cpu::BFC_ISA
