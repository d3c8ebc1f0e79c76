// What a kernel is: a struct of arguments with
//   Shared                     the block's shared memory, which starts out undefined
//   kResidentBlocks            how many blocks must fit a multiprocessor, which caps the registers
//   operator()(block, shared)  run by each of the block's kThreads threads

#pragma once

#include <cstdint>

#include "cuda/run.h"

#ifdef __CUDACC__
#include "cuda/hardware.h"
#else
#include "cuda/tests/shim.h"
#endif

namespace bfc::cuda {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr unsigned kAllLanes = 0xffffffff;

BFC_ANYWHERE constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
BFC_ANYWHERE constexpr int64_t Max(int64_t a, int64_t b) { return a < b ? b : a; }
BFC_ANYWHERE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many of `room` places the `left` remaining items fill.
BFC_ANYWHERE constexpr int Filled(int64_t left, int room) {
  return static_cast<int>(Max(0, Min(left, room)));
}

// The least power of two that is at least `count`, or else `limit`.
constexpr int PowerOfTwo(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

template <class Kernel>
void Launch(const Device& device, const Kernel& kernel, int64_t blocks) {
  static_assert(sizeof(typename Kernel::Shared) <= 99 << 10, "sm_86 gives a block no more");
  for (int64_t first = 0; first < blocks; first += device.max_blocks) {
    LaunchGrid<kThreads>(device.stream, kernel, first, Min(blocks - first, device.max_blocks));
  }
}

}  // namespace bfc::cuda
