// The activations, and the loop that ends every float op: add, activate, round, store.

#pragma once

#include "cpu/kernels/simd.h"

namespace bfc::cpu::BFC_ISA {

// e^x, to about one rounding error. A large x gives infinity, but a very negative one gives e^-80.
template <class T>
BFC_INLINE Vector<T> Exp(Vector<T> x) {
  constexpr bool kDouble = sizeof(T) == 8;
  constexpr int kMantissa = kDouble ? 52 : 23, kBias = kDouble ? 1023 : 127;
  constexpr T kLowest = -80, kHighest = kDouble ? 710 : 89;  // the latter rounds to 2^(kBias + 1)
  x = x < kLowest ? Splat(kLowest) : x > kHighest ? Splat(kHighest) : x;
  // x = n ln 2 + r. Adding a huge number rounds n, and leaves n + kBias in the low bits.
  constexpr T kRounder = T(3) * T(int64_t{1} << (kMantissa - 1)) + kBias;
  const Vector<T> shifted = Madd(x, Splat<T>(1.4426950408889634), Splat(kRounder));
  const Vector<T> n = shifted - kRounder;
  // ln 2 in two parts, the first so short that n times it is exact.
  const Vector<T> r = Madd(n, Splat<T>(2.1219444005469058e-4), Madd(n, Splat<T>(-0.693359375), x));
  // Taylor's series: with |r| < 0.35, these are the terms above the rounding error.
  constexpr int kTerms = kDouble ? 13 : 7;
  double coefficient = 1;
  BFC_UNROLL for (int i = 2; i <= kTerms; ++i) coefficient /= i;
  Vector<T> sum = Splat<T>(coefficient);
  BFC_UNROLL for (int i = kTerms; i > 0; --i) sum = Madd(sum, r, Splat<T>(coefficient *= i));
  using Bits = Vector<std::make_unsigned_t<MaskLane<T>>>;
  return sum * Vector<T>(Bits(shifted) << kMantissa);
}

// Each comparison below is false for NaN, so that a NaN comes out as it went in.
template <class T>
BFC_INLINE Vector<T> Activate(Vector<T> z, Activation activation) {
  using V = Vector<T>;
  if (activation == Activation::kNone) return z;
  if (activation == Activation::kRelu) return z <= 0 ? V{} : z;
  if (activation == Activation::kRelu6) return z <= 0 ? V{} : z > 6 ? Splat<T>(6) : z;
  // Both others are z times a sigmoid: gelu's (1 + tanh u) / 2 is the sigmoid of 2u.
  constexpr double kSlope = -2 * 0.7978845608028654;  // sqrt(2 / pi)
  const V exponent = activation == Activation::kSilu
                         ? -z
                         : z * Madd(z * z, Splat<T>(kSlope * 0.044715), Splat<T>(kSlope));
  return z / (1 + Exp<T>(exponent));
}

// out = activation(x + values), or with y, activation(values * x + y).
// `values` is readable up to a whole vector. `out` may be `x`. With kLong, the arrays continue
// past `count`, and so are prefetched.
template <bool kLong, class T, class In, class Out>
void Apply(const In* x, const In* y, const T* values, Activation activation, int64_t count,
           Out* out) {
  const auto run = [=](auto with_y, Activation known) {
    ForVectors<T>(count, [=](int64_t i, auto lanes) {
      if (kLong) KeepAhead(x + i), KeepAhead(out + i);
      if (kLong && with_y) KeepAhead(y + i);
      const Vector<T> a = lanes.template Get<T>(x + i), b = Load<T>(values + i);
      const Vector<T> z = with_y ? Madd(b, a, lanes.template Get<T>(y + i)) : a + b;
      lanes.Put(out + i, Activate<T>(z, known));
    });
  };
  if (activation == Activation::kNone) {
    y ? run(std::true_type{}, Activation::kNone) : run(std::false_type{}, Activation::kNone);
  } else {
    y ? run(std::true_type{}, activation) : run(std::false_type{}, activation);
  }
}

// A product's epilogue, on `count` sums that go to `offset` in the result.
template <class T>
void StoreResults(const Product& p, const T* sums, const T* bias, int64_t count, int64_t offset) {
  const auto to = [&](auto* out) {
    Apply<false, T, T>(sums, nullptr, bias, p.activation, count, out + offset);
  };
  if constexpr (std::is_same_v<T, double>) {
    to(static_cast<double*>(p.out.data));
  } else {
    switch (p.out.type) {
      case Type::kF32:
        return to(static_cast<float*>(p.out.data));
      case Type::kBF16:
        return to(static_cast<BF16*>(p.out.data));
      case Type::kF16:
        return to(static_cast<F16*>(p.out.data));
      case Type::kF64:
      case Type::kI8:
      case Type::kI32:
      case Type::kU8:
        Refused();
    }
  }
}

// Part of a product's bias, or zeros if it has none. `to` is filled up to a whole vector.
template <class T>
void LoadBias(const Product& p, int64_t column, int64_t count, T* to) {
  if (p.bias.data) return Convert(p.bias, column, count, to);
  __builtin_memset(to, 0, RoundUp(count, kLanes<T>) * sizeof(T));
}

}  // namespace bfc::cpu::BFC_ISA
