// Chooses the kernel for float x, with float or plain int8 weights.

#include "cuda/product.h"

namespace bfc::cuda {
namespace {

template <class W, bool kTransposed, int kRows>
using Dense = std::conditional_t<kTransposed, ColumnMajor<W, kRows>, DepthMajor<W, kRows>>;

template <class W, bool kTransposed>
void ChooseEngine(const DenseProduct& p, const Device& device) {
  if constexpr (sizeof(W) == 8) {
    RunProduct<Scalar<Dense<W, kTransposed, 4>, double>>(p, device);
  } else if (p.rows == 1) {
    RunProduct<Scalar<Dense<W, kTransposed, 1>>>(p, device);
  } else if constexpr (sizeof(W) == 4) {
    RunProduct<Scalar<Dense<W, kTransposed, kLaneRows>>>(p, device);
  } else if (p.x.type == Type::kF32) {
    RunProduct<Scalar<Dense<W, kTransposed, kLaneRows>>>(p, device);
  } else {
    RunProduct<Tensor<Dense<W, kTransposed, 16>>>(p, device);
  }
}

template <class W>
void ChooseLayout(const DenseProduct& p, const Device& device) {
  p.transpose_w ? ChooseEngine<W, true>(p, device) : ChooseEngine<W, false>(p, device);
}

}  // namespace

void Run(const DenseProduct& p, const Device& device) {
  if (p.out.type == Type::kF64) {
    // Float64 sums of narrower weights are too rare to have fast kernels.
    if (IsTiny(p) || p.w.type != Type::kF64) return RunTiny<double>(p, device);
    return ChooseLayout<double>(p, device);
  }
  if (IsTiny(p)) return RunTiny<float>(p, device);
  if (p.w.type == Type::kBF16) return ChooseLayout<BF16>(p, device);
  if (p.w.type == Type::kF16) return ChooseLayout<F16>(p, device);
  if (p.w.type == Type::kI8) return ChooseLayout<int8_t>(p, device);
  ChooseLayout<float>(p, device);
}

}  // namespace bfc::cuda
