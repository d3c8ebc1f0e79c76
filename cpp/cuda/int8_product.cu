// Chooses the kernel for int8 x and int8 weights.

#include "cuda/product.h"

namespace bfc::cuda {
namespace {

template <int kRows>
void ChooseLayout(const Int8Product& p, const Device& device) {
  if (p.transpose_w) return RunProduct<Integer<ColumnMajor<int8_t, kRows>>>(p, device);
  RunProduct<Integer<DepthMajor<int8_t, kRows>>>(p, device);
}

}  // namespace

void Run(const Int8Product& p, const Device& device) {
  if (IsTiny(p)) return RunTiny<int32_t>(p, device);
  p.rows == 1 ? ChooseLayout<1>(p, device) : ChooseLayout<kLaneRows>(p, device);
}

}  // namespace bfc::cuda
