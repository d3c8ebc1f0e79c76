// Runs the CPU kernels' sweep on the CUDA kernels: on a GPU, or with BFC_EMULATED through the shim.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "cuda/run.h"
#include "tests/sweep.h"

#ifndef BFC_EMULATED
#include <cuda_runtime_api.h>
#endif

namespace bfc {
namespace {

constexpr const char* kUsage = R"(usage: [usual|awkward] [ONE_IN] [--seed N] [--verbose]
  usual    aligned buffers, and sums split as the device likes
  awkward  buffers off by one element, a tiny workspace, and five blocks in a launch
  ONE_IN   run a sample of the cases, which the seed picks
)";

#ifdef BFC_EMULATED
cuda::Device Device() { return {nullptr, 132}; }  // an H100
void Copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void Free(void* memory) { std::free(memory); }
void* Allocate(size_t bytes) { return std::memset(std::malloc(bytes), 0xff, bytes); }
#else
void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "FAILED: %s\n", cudaGetErrorString(status));
  std::exit(1);
}
cuda::Device Device() { return cuda::CurrentDevice(nullptr); }
void Copy(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}
void Free(void* memory) { Check(cudaFree(memory)); }
void* Allocate(size_t bytes) {
  void* memory;
  Check(cudaMalloc(&memory, bytes));
  Check(cudaMemset(memory, 0xff, bytes));
  return memory;
}
#endif

int Bytes(Type type) {
  if (type == Type::kBF16 || type == Type::kF16) return 2;
  return type == Type::kF64 ? 8 : type == Type::kI8 ? 1 : 4;
}

// Points a problem at copies of its arrays on the device, and brings the results back at the end.
// Each copy ends where its allocation does, so that a sanitizer sees any access beyond.
class Mirror {
 public:
  explicit Mirror(bool shifted) : shifted_(shifted) {}

  ~Mirror() {
    for (const auto& [host, device, bytes] : results_) Copy(host, device, bytes);
    for (void* memory : allocations_) Free(memory);
  }

  void Move(Product& p, int64_t matrix_size) {
    Move(p.x, p.x_groups * p.rows * p.depth);
    Move(p.w, p.stack * matrix_size);
    Move(p.index, p.groups, 4);
    Move(p.bias, p.columns);
    Move(p.out.data, p.groups * p.rows * p.columns, Bytes(p.out.type));
  }

  void Move(DenseProduct& p) { Move(p, p.depth * p.columns); }

  void Move(Int8Product& p) {
    Move(p, p.depth * p.columns);
    Move(p.scale, p.columns, 4);
  }

  void Move(QuantizedProduct& p) {
    Move(p, p.panels * p.words * kPanel);
    Move(p.scale.values.data, p.stack * p.panels * p.scale_groups * kPanel, 4);
    Move(p.zero_point, p.stack * p.panels * p.scale_groups * kPanel, 1);
  }

  void Move(Channelwise& p) {
    const int64_t count = p.groups * p.channels, size = count * p.outer * p.inner;
    const bool in_place = p.x.data == p.out.data;
    Move(p.out.data, size, Bytes(p.out.type));
    in_place ? void(p.x.data = p.out.data) : Move(p.x, size);
    Move(p.y, size);
    Move(p.values, count, p.x.type == Type::kF64 ? 8 : 4);
  }

  void Move(ChannelSum& p) {
    const int64_t count = p.groups * p.channels, size = count * p.outer * p.inner;
    const int wide = p.g.type == Type::kF64 ? 8 : 4;
    Move(p.g, size);
    Move(p.x, size);
    Move(p.scale, count, wide);
    Move(p.sums, count, wide);
    Move(p.dx, size, Bytes(p.x.type));
  }

  void* Workspace(size_t bytes) { return allocations_.emplace_back(Allocate(bytes)); }

 private:
  struct Result {
    void *host, *device;
    size_t bytes;
  };

  void Move(Input& input, int64_t size) { Move(input.data, size, Bytes(input.type)); }

  template <class T>
  void Move(T*& pointer, int64_t size, int element_bytes) {
    if (!pointer) return;
    const size_t bytes = size * element_bytes, shift = shifted_ ? element_bytes : 0;
    void* copy = static_cast<char*>(Workspace(shift + bytes)) + shift;
    Copy(copy, pointer, bytes);
    if constexpr (!std::is_const_v<T>) results_.push_back({pointer, copy, bytes});
    pointer = static_cast<T*>(copy);
  }

  bool shifted_;
  std::vector<void*> allocations_;
  std::vector<Result> results_;
};

template <class Problem>
bool Solve([[maybe_unused]] Problem p, [[maybe_unused]] bool awkward) {
  if constexpr (cuda::kSolves<Problem>) {
    Mirror mirror(awkward);
    mirror.Move(p);
    cuda::Device device = Device();
    device.workspace_bytes = awkward ? 64 : 64 << 10;
    device.workspace = mirror.Workspace(device.workspace_bytes);
    if (awkward) device.max_blocks = 5;
    cuda::Run(p, device);
  }
  return cuda::kSolves<Problem>;
}

}  // namespace
}  // namespace bfc

int main(int argc, char** argv) {
  using namespace bfc;
  tests::Options options;
  std::string mode = "usual";
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    if (argument == "usual" || argument == "awkward") {
      mode = argument;
    } else if (argument == "--seed" && i + 1 < argc) {
      options.seed = std::strtoul(argv[++i], nullptr, 10);
    } else if (argument == "--verbose") {
      options.verbose = true;
    } else if ((options.one_in = std::atoi(argv[i])) < 1) {
      std::fputs(kUsage, stderr);
      return 2;
    }
  }
  const auto run = [&](const tests::Problem& problem, int) {
    return std::visit([&](const auto& p) { return Solve(p, mode == "awkward"); }, problem);
  };
#ifdef BFC_EMULATED
  constexpr int kRuns = 1;
#else
  constexpr int kRuns = 2;  // they must give the same bits
#endif
  return tests::Sweep({{mode, run, kRuns}}, options) ? 0 : 1;
}
