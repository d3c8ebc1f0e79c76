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

// A ratio of two polynomials takes half the instructions of an exponential. From 9 on, it is 1.
BFC_INLINE F32 Tanh(F32 x) {
  constexpr float kAbove[] = {1.3419819e-08f, 2.06612604e-05f, 0.00349899591f, 0.133839801f, 1};
  constexpr float kBelow[] = {7.80472817e-07f, 0.000329103816f, 0.0258902051f, 0.46717301f, 1};
  const F32 size = Abs(x), square = x * x;
  const F32 ratio = size * Polynomial(square, kAbove) / Polynomial(square, kBelow);
  return WithSignOf(x, ((size >= 9) | (ratio > 1)) ? Splat(1.f) : ratio);
}

// For x > 0, erfc(x) e^(x^2) is nearly proportional to this t.
BFC_INLINE F32 Erfc(F32 x) {
  constexpr float kOverT[] = {0.061858803f,  -0.288880616f, 0.435596436f,
                              -0.233074412f, 0.276263773f,  0.120415039f,
                              0.205595672f,  0.210609436f,  0.21161589f};
  const F32 t = 1 / Madd(Abs(x), Splat(0.375f), Splat(1.f));
  const F32 tail = t * Polynomial(t, kOverT) * FullExp(-x * x);
  return x < 0 ? 2 - tail : tail;
}

BFC_INLINE F32 Erf(F32 x) {
  constexpr float kOverX[] = {7.84725926e-05f, -0.000800818903f, 0.00518809911f, -0.0268536918f,
                              0.112835824f,    -0.37612626f,     1.12837911f};
  return Abs(x) < 1 ? x * Polynomial(x * x, kOverX) : WithSignOf(x, 1 - Erfc(Abs(x)));
}

// Applies a function of the C library to each lane.
template <class Function, class... Vectors>
BFC_INLINE F32 EachLane(Function function, Vectors... v) {
  F32 result = {};
  for (int i = 0; i < kLanes<float>; ++i) result[i] = function(v[i]...);
  return result;
}

BFC_INLINE F32 Floor(F32 x) {
  const F32 nearest = WithSignOf(x, Abs(x) + 0x1p23f - 0x1p23f);
  return Abs(x) < 0x1p23f ? (nearest > x ? nearest - 1 : nearest) : x;
}

// x = 2^n m, with m within a factor of sqrt 2 of 1. Then log m = 2 atanh s, for a small s.
// A subnormal x counts as zero, as it does in XLA.
BFC_INLINE F32 Log(F32 x) {
  constexpr float kOverCube[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3};
  const I32 n = I32(U32(x) - 0x3f3504f3) >> 23;
  const F32 m = F32(U32(x) - (U32(n) << 23)), s = (m - 1) / (m + 1);
  const F32 near = Madd(s * s * s, Polynomial(s * s, kOverCube), s + s);
  const F32 log = Madd(__builtin_convertvector(n, F32), Splat(0.69314718056f), near);
  const F32 inf = Splat(__builtin_inff());
  return Abs(x) < 0x1p-126f ? -inf : x < 0 ? Splat(__builtin_nanf("")) : x < inf ? log : x;
}

// The second term makes up for what was lost in rounding 1 + x.
BFC_INLINE F32 Log1p(F32 x) {
  const F32 u = 1 + x, log = Log(u);
  return u == 1 ? x : ((u > 0) & (u < 0x1p24f)) ? log + (x - (u - 1)) / u : log;
}

BFC_INLINE F32 Expm1(F32 x) {
  constexpr float kOverX[] = {1.f / 40320, 1.f / 5040, 1.f / 720, 1.f / 120,
                              1.f / 24,    1.f / 6,    1.f / 2,   1};
  return Abs(x) < 0.5f ? x * Polynomial(x, kOverX) : FullExp(x) - 1;
}

// sin(x + kQuarters * pi / 2). x is reduced by pi / 2 in four parts, of which the first three are
// so short that their multiples are exact. That holds up to about 2^12.
template <int kQuarters>
BFC_INLINE F32 Sine(F32 x) {
  constexpr float kHalfPi[] = {0x1.92p0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f};
  constexpr float kSine[] = {1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1};
  constexpr float kCosine[] = {-1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -1.f / 2, 1};
  const F32 shifted = Madd(x, Splat(0.63661977237f), Splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  F32 r = x;
  BFC_UNROLL for (float part : kHalfPi) r -= n * part;
  const U32 quarter = U32(shifted) + kQuarters;
  const F32 size = (quarter & 1) == 0 ? r * Polynomial(r * r, kSine) : Polynomial(r * r, kCosine);
  const F32 sine = F32(U32(size) ^ (quarter & 2) << 30);
  const I32 is_large = Abs(x) > 4096;
  if (!Reduce(is_large, [](I32 a, I32 b) { return a | b; })) return sine;
  // The other lanes keep their bits, since the threads decide which entries share a vector.
  const auto exact = [](float a) { return kQuarters ? __builtin_cosf(a) : __builtin_sinf(a); };
  return is_large ? EachLane(exact, x) : sine;
}

}  // namespace bfc::cpu::BFC_ISA
