// From a product's finished sum to the element of the result at `index`.

#pragma once

#include "cuda/numbers.h"

namespace bfc::cuda {

template <class T>
BFC_DEVICE void StoreFloat(Output out, int64_t index, T value) {
  if (sizeof(T) == 8 || out.type == Type::kF32) {
    static_cast<T*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] = out.type == Type::kF16 ? ToF16(value) : ToBF16(value);
  }
}

struct FloatEpilogue {
  Product p;

  template <class T>
  BFC_DEVICE void operator()(int64_t index, T sum) const {
    T z[1] = {p.bias.data ? sum + Element<T>(p.bias, index % p.columns) : sum};
    Activate(z, p.activation);
    StoreFloat(p.out, index, z[0]);
  }
};

struct Int8Epilogue {
  Int8Product p;

  BFC_DEVICE void operator()(int64_t index, int32_t sum) const {
    const int64_t column = index % p.columns;
    if (p.bias.data && p.bias.type == Type::kI32) {
      const int64_t bias = static_cast<const int32_t*>(p.bias.data)[column];
      sum = Max(INT32_MIN, Min(sum + bias, INT32_MAX));
    }
    if (p.out.type == Type::kI32) {
      static_cast<int32_t*>(p.out.data)[index] = Rectify(sum, p.activation);
      return;
    }
    // These intrinsics are never fused, so the multiplication and the addition each round.
    float value = __fmul_rn(sum, p.scale[column]);
    if (p.bias.data && p.bias.type == Type::kF32) {
      value = __fadd_rn(value, static_cast<const float*>(p.bias.data)[column]);
    }
    value = Rectify(value, p.activation);
    if (p.out.type != Type::kI8) return StoreFloat(p.out, index, value);
    value = value == value ? fminf(fmaxf(value, -127), 127) : 0;  // as XLA: NaN is 0
    if (p.rounding == Rounding::kHalfEven) value = rintf(value);
    if (p.rounding == Rounding::kHalfAway) value = roundf(value);
    static_cast<int8_t*>(p.out.data)[index] = static_cast<int>(value);
  }
};

template <class Problem>
using EpilogueOf =
    std::conditional_t<std::is_same_v<Problem, Int8Product>, Int8Epilogue, FloatEpilogue>;

}  // namespace bfc::cuda
