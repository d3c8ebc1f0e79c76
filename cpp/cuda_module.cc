// jax_biasfc._cuda: hands out the CUDA handlers.

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <utility>

#include "cuda/run.h"
#include "ffi/handlers.h"

namespace bfc {
namespace {

struct CudaBackend {
  static constexpr std::initializer_list<xla::ffi::Traits> kTraits = {
      xla::ffi::Traits::kCmdBufferCompatible};
  template <class Problem>
  static constexpr bool kSolves = cuda::kSolves<Problem>;

  // The workspace is one more result. Memory from XLA's ScratchAllocator is freed when the handler
  // returns, but a CUDA graph would go on writing to it at every replay.
  template <class Binding>
  static auto Bind(Binding&& binding) {
    return std::move(binding)
        .template Ret<xla::ffi::BufferR1<xla::ffi::U32>>()
        .template Ctx<xla::ffi::PlatformStream<CUstream_st*>>();
  }

  template <class Problem>
  static void Run(xla::ffi::ResultBufferR1<xla::ffi::U32> workspace, CUstream_st* stream,
                  const Problem& problem) {
    cuda::Device device = cuda::CurrentDevice(stream);
    device.workspace = workspace->untyped_data();
    device.workspace_bytes = workspace->size_bytes();
    cuda::Run(problem, device);
  }
};

}  // namespace
}  // namespace bfc

NB_MODULE(_cuda, module) {
  bfc::ffi::DefineHandlers<bfc::CudaBackend>(module);
  module.attr("jaxlib_version") = BFC_JAXLIB_VERSION;
}
