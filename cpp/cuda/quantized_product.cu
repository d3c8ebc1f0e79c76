// Chooses the kernel for quantized weights.

#include "cuda/product.h"

namespace bfc::cuda {
namespace {

template <int kBits>
void ChooseEngine(const QuantizedProduct& p, const Device& device) {
  if (!p.transpose_w) {
    RunProduct<Scalar<QuantizedBackward<kBits, kLaneRows>>>(p, device);
  } else if (p.rows == 1 && p.quantize_x) {
    RunProduct<RoundedRow<Quantized<kBits, 1>>>(p, device);
  } else if (p.rows == 1) {
    RunProduct<Scalar<Quantized<kBits, 1>>>(p, device);
  } else if (p.x.type == Type::kF32 && !p.quantize_x) {
    RunProduct<Scalar<Quantized<kBits, kLaneRows>>>(p, device);
  } else {
    RunProduct<Tensor<Quantized<kBits, 16>>>(p, device);
  }
}

}  // namespace

void Run(const QuantizedProduct& p, const Device& device) {
  if (p.bits == 8) return ChooseEngine<8>(p, device);
  if (p.x.type != Type::kBF16 || p.quantize_x || !p.transpose_w) return ChooseEngine<4>(p, device);
  if (p.rows == 1) return RunProduct<Tensor<Quantized<4, 1>, true>>(p, device);
  RunProduct<Tensor<Quantized<4, 16>, true>>(p, device);
}

}  // namespace bfc::cuda
