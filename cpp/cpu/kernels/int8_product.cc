// Exact products of int8 with int8, and the rescaling that follows.

#include "cpu/kernels/dense_kernels.h"
#include "cpu/kernels/entries.h"

namespace bfc::cpu::BFC_ISA {
namespace {

I32 AddSaturating(I32 a, I32 b) {
  const I32 wrapped = I32(U32(a) + U32(b));
  return ((a ^ wrapped) & (b ^ wrapped)) < 0 ? (a >> 31) ^ INT32_MAX : wrapped;
}

Bytes RoundToInt8(F32 v, Rounding rounding) {
  v = v < -127 ? Splat(-127.0f) : v > 127 ? Splat(127.0f) : v == v ? v : F32{};  // as XLA: NaN is 0
  if (rounding == Rounding::kHalfEven) v = RoundToEven(v);
  I32 whole = __builtin_convertvector(v, I32);
  if (rounding == Rounding::kHalfAway) {
    const F32 rest = v - __builtin_convertvector(whole, F32);
    whole += (rest <= -0.5f) - (rest >= 0.5f);  // true is -1
  }
  return __builtin_convertvector(whole, Bytes);
}

// The build turns off contraction, so the multiplication and the addition each round.
void Finish(const Product& product, const Block& block, Sums sums) {
  const Int8Product p = static_cast<const Int8Product&>(product);
  const auto* int_bias =
      p.bias.type == Type::kI32 ? static_cast<const int32_t*>(p.bias.data) : nullptr;
  const auto* float_bias = int_bias ? nullptr : static_cast<const float*>(p.bias.data);
  const int8_t* x = static_cast<const int8_t*>(p.x.data) + XOffset(p, block) - block.k;
  for (int64_t row = 0; row < block.rows; ++row) {
    const uint32_t* totals = RowsOf<uint32_t>(sums)[row];
    const uint32_t excess = Excess(x + row * p.depth, p.depth);
    const int64_t offset = OutOffset(p, block) + row * p.columns, first = block.column;
    ForVectors<float>(block.columns, [&](int64_t i, auto lanes) {
      const auto put = [&](auto* out, auto v) { lanes.Put(out + offset + i, v); };
      I32 total = I32(Load<uint32_t>(totals + i) - excess);
      if (int_bias) total = AddSaturating(total, lanes.template Get<int32_t>(int_bias + first + i));
      if (p.out.type == Type::kI32) {
        return put(static_cast<int32_t*>(p.out.data),
                   p.activation == Activation::kRelu ? total & (total > 0) : total);
      }
      F32 v = __builtin_convertvector(total, F32) * lanes.template Get<float>(p.scale + first + i);
      if (float_bias) v += lanes.template Get<float>(float_bias + first + i);
      v = Activate<float>(v, p.activation);
      switch (p.out.type) {
        case Type::kI8:
          return put(static_cast<int8_t*>(p.out.data), RoundToInt8(v, p.rounding));
        case Type::kBF16:
          return put(static_cast<BF16*>(p.out.data), v);
        case Type::kF16:
          return put(static_cast<F16*>(p.out.data), v);
        default:
          return put(static_cast<float*>(p.out.data), v);
      }
    });
  }
}

}  // namespace

ProductKernel ChooseInt8(const Int8Product& p, int64_t rows) {
  return DenseKernel<IntKind, int8_t, Finish>(p, rows);
}

}  // namespace bfc::cpu::BFC_ISA
