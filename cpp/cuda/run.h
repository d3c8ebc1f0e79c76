// The CUDA back end: queues the kernels that solve a problem, and never waits or allocates.
// The same problem on the same kind of device gives the same bits. Throws std::runtime_error if a
// launch fails.

#pragma once

#include <cstdint>
#include <type_traits>

#include "problems.h"

struct CUstream_st;

namespace bfc::cuda {

struct Device {
  CUstream_st* stream = nullptr;
  int multiprocessors = 1;
  // For partial sums, aligned to 8 bytes. Any size is right: a small one leaves sums less split.
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  int64_t max_blocks = INT32_MAX;  // in one launch
};

// Describes the calling thread's device, without a workspace.
Device CurrentDevice(CUstream_st* stream);

template <class Problem, class... Listed>
constexpr bool kIsOneOf = (std::is_same_v<Problem, Listed> || ...);

// The problems that have a Run below. One that only derives from them does not count.
template <class Problem>
constexpr bool kSolves =
    kIsOneOf<Problem, DenseProduct, Int8Product, QuantizedProduct, Channelwise, ChannelSum>;

void Run(const DenseProduct&, const Device&);
void Run(const Int8Product&, const Device&);
void Run(const QuantizedProduct&, const Device&);
void Run(const Channelwise&, const Device&);
void Run(const ChannelSum&, const Device&);

}  // namespace bfc::cuda
