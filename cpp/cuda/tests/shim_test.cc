// Tests the shim on a small kernel. It is right unless an argument names a fault to add.

#include <string>

#include "cuda/numbers.h"

namespace bfc::cuda {
namespace {

// Reverses an array through shared memory.
struct Reverse {
  using Four = Vector<float, 4>;
  using Shared = Four[kThreads];
  std::string fault;
  float* values;

  void operator()(int64_t, Shared& shared) const {
    const int thread = threadIdx.x;
    StartCopy(&shared[thread], values + 4 * thread + (fault == "copy"), 16);
    CloseBatch();
    if (fault != "no-wait") AwaitBatches<0>();
    if (fault != "no-barrier" && (fault != "barrier" || thread >= 32)) __syncthreads();
    if (fault != "shuffle" || thread != 5) __shfl_xor_sync(kAllLanes, thread, 1);
    At<Four>(values + 4 * thread + (fault == "vector")) = shared[kThreads - 1 - thread];
    AwaitBatches<0>();
  }
};

}  // namespace
}  // namespace bfc::cuda

int main(int argc, char** argv) {
  using namespace bfc::cuda;
  alignas(16) float values[4 * kThreads + 1];
  for (int i = 0; i <= 4 * kThreads; ++i) values[i] = i / 4;
  Launch(Device{}, Reverse{argc > 1 ? argv[1] : "", values}, 1);
  for (int i = 0; i < 4 * kThreads; ++i) {
    if (values[i] != kThreads - 1 - i / 4) emulation::Fail("wrong value");
  }
}
