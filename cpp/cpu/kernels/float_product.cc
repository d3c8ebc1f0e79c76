// Products of floats with float or int8 weights.

#include "cpu/kernels/dense_kernels.h"
#if defined(BFC_HAS_avx512bf16)
#include "cpu/kernels/pair_kind.h"
#endif

namespace bfc::cpu::BFC_ISA {
namespace {

template <class T>
ProductKernel Choose(const Product& p, int64_t rows) {
  ProductKernel kernel;
  WithElements<T>(p.w, [&](auto* w) {
    kernel = DenseKernel<FloatKind<T>, std::decay_t<decltype(*w)>, FinishFloats<T>>(p, rows);
  });
  return kernel;
}

}  // namespace

ProductKernel ChooseDense(const DenseProduct& p, int64_t rows) {
#if defined(BFC_HAS_avx512bf16)
  if (p.x.type == Type::kBF16 && p.w.type == Type::kBF16 && p.out.type != Type::kF64) {
    return DenseKernel<PairKind, PairKind::Value, FinishFloats<float>>(p, rows);
  }
#endif
  return p.out.type == Type::kF64 ? Choose<double>(p, rows) : Choose<float>(p, rows);
}

}  // namespace bfc::cpu::BFC_ISA
