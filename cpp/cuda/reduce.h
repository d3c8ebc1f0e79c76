// Sums across threads and across blocks, always in the same order.

#pragma once

#include "cuda/launch.h"

namespace bfc::cuda {

// `ways` threads, `stride` apart, each hold a part of N sums. The first gets the totals.
// The whole block calls this, and `ways` is a power of two.
template <class T, int N>
BFC_DEVICE void AddAcrossThreads(T (&sums)[N], int way, int ways, int stride,
                                 T (&shared)[N][kThreads]) {
  const int thread = threadIdx.x;
  BFC_ROLLED for (int half = ways / 2; half > 0; half /= 2) {
    if (way >= half && way < 2 * half) {
      BFC_UNROLL for (int i = 0; i < N; ++i) shared[i][thread] = sums[i];
    }
    __syncthreads();
    if (way < half) {
      BFC_UNROLL for (int i = 0; i < N; ++i) sums[i] += shared[i][thread + half * stride];
    }
  }
}

// `count` sums, each of which `splits` blocks may share. Finish is called as (index, total).
template <class T, class Finish>
struct SplitSums {
  Finish finish;
  int64_t count, splits;
  T* parts;  // [splits, count]

  // Splits each sum `wanted` ways, or as far as the workspace allows.
  static SplitSums Plan(const Device& device, Finish finish, int64_t count, int64_t wanted) {
    const int64_t splits = Max(1, Min(wanted, device.workspace_bytes / sizeof(T) / count));
    return {finish, count, splits, static_cast<T*>(device.workspace)};
  }

  BFC_DEVICE void Put(int64_t split, int64_t index, T sum) const {
    if (splits == 1) return finish(index, sum);
    parts[split * count + index] = sum;
  }
};

template <class T, class Finish>
struct SecondPass {
  static constexpr int kResidentBlocks = 4;
  using Shared = T[1][kThreads];
  SplitSums<T, Finish> sums;
  int ways;

  BFC_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int width = kThreads / ways, way = threadIdx.x / width;
    const int64_t index = block * width + threadIdx.x % width;
    T total[1] = {};
    if (index < sums.count) {
      for (int split = way; split < sums.splits; split += ways) {
        total[0] += sums.parts[split * sums.count + index];
      }
    }
    AddAcrossThreads(total, way, ways, width, shared);
    if (way == 0 && index < sums.count) sums.finish(index, total[0]);
  }
};

// Follows the kernel that calls Put.
template <class T, class Finish>
void Complete(const Device& device, const SplitSums<T, Finish>& sums) {
  if (sums.splits == 1) return;
  const int ways = PowerOfTwo(sums.splits / 8, kThreads);
  Launch(device, SecondPass<T, Finish>{sums, ways}, CeilDiv(sums.count, kThreads / ways));
}

}  // namespace bfc::cuda
