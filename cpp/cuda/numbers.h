// Number types, short vectors of them, and the activations.

#pragma once

#include <type_traits>

#include "cuda/launch.h"

namespace bfc::cuda {

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
BFC_DEVICE T Narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, BF16>) {
    return BF16{ToBF16(value)};
  } else if constexpr (std::is_same_v<T, F16>) {
    return F16{ToF16(value)};
  } else {
    return value;
  }
}

// Conversion instructions run at an eighth of the arithmetic's rate. So a code is made unsigned
// and placed in the significand of a power of two, and both offsets are subtracted, exactly.
BFC_DEVICE float ByteToFloat(uint32_t word, int byte) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + byte)) - 0x800080;
}

BFC_DEVICE float NibbleToFloat(uint32_t word, int nibble) {
  const int shift = nibble % 4 * 4;
  const uint32_t power = (127 + 23 - shift) << 23;
  const uint32_t bits = MaskAndFlip(word >> (nibble / 4 * 16), 15 << shift, power | 8 << shift);
  return __uint_as_float(bits) - ((0x800000 >> shift) + 8);
}

// N values that move in accesses of up to 16 bytes. Narrow ones stay packed until they are used,
// so that nothing waits for a load before it must.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  using Packed = std::conditional_t<N * sizeof(T) >= 4, uint32_t, uint16_t>;
  using Word = std::conditional_t<sizeof(T) >= 4, T, Packed>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  Word words[N / kPerWord];

  BFC_DEVICE Wide<T> operator[](int i) const {
    const Word word = words[i / kPerWord];
    if constexpr (std::is_same_v<T, BF16>) {
      return __uint_as_float(i % 2 ? word & 0xffff0000 : uint32_t{word} << 16);
    } else if constexpr (std::is_same_v<T, F16>) {
      return FromF16(word >> (i % 2 * 16));
    } else if constexpr (std::is_same_v<T, int8_t>) {
      return ByteToFloat(word, i % 4);
    } else {
      return word;
    }
  }

  // The place must hold zero.
  BFC_DEVICE void Set(int i, T value) {
    if constexpr (sizeof(T) >= 4) {
      words[i] = value;
    } else {
      const uint32_t bits = static_cast<std::make_unsigned_t<T>>(value);
      words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(T));
    }
  }
};

BFC_ANYWHERE bool IsAligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// `count` values from any address, and then zeros.
template <int N, class T>
BFC_DEVICE Vector<T, N> LoadSome(const T* from, int count) {
  if (count == N && IsAligned(from, alignof(Vector<T, N>))) return At<Vector<T, N>>(from);
  Vector<T, N> values = {};
  if (count == 0) return values;
  BFC_UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) values.Set(i, from[i]);
  }
  return values;
}

template <class T, int N>
BFC_DEVICE void StoreSome(T* to, const Wide<T> (&values)[N], int count) {
  if (count == N && IsAligned(to, alignof(Vector<T, N>))) {
    Vector<T, N> narrow = {};
    BFC_UNROLL for (int i = 0; i < N; ++i) narrow.Set(i, Narrow<T>(values[i]));
    At<Vector<T, N>>(to) = narrow;
    return;
  }
  BFC_UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) to[i] = Narrow<T>(values[i]);
  }
}

// One element of an array whose type is known only at run time.
template <class T>
BFC_DEVICE T Element(Input array, int64_t i) {
  if (array.type == Type::kI8) return static_cast<const int8_t*>(array.data)[i];
  if (array.type == Type::kF32) return static_cast<const float*>(array.data)[i];
  if (sizeof(T) == 8 && array.type == Type::kF64) return static_cast<const double*>(array.data)[i];
  const uint16_t bits = static_cast<const uint16_t*>(array.data)[i];
  return array.type == Type::kF16 ? FromF16(bits) : __uint_as_float(uint32_t{bits} << 16);
}

// Each comparison is false for NaN, which so passes through.
template <class T>
BFC_DEVICE T Rectify(T z, Activation activation) {
  if (activation == Activation::kNone) return z;
  return z <= 0 ? 0 : activation == Activation::kRelu6 && z > 6 ? 6 : z;
}

template <class T, int N>
BFC_DEVICE void Activate(T (&values)[N], Activation activation) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu || activation == Activation::kRelu6) {
    BFC_UNROLL for (T& z : values) z = Rectify(z, activation);
    return;
  }
  // Both others are z times a sigmoid: gelu's (1 + tanh u) / 2 is the sigmoid of 2u.
  constexpr double kSlope = -2 * 0.7978845608028654;  // sqrt(2 / pi)
  BFC_UNROLL for (T& z : values) {
    const T slope =
        activation == Activation::kSilu ? -1 : fma(z * z, T(kSlope * 0.044715), T(kSlope));
    z /= 1 + exp(z * slope);
  }
}

}  // namespace bfc::cuda
