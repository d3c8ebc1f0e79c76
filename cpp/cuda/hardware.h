// Everything that only nvcc can compile. tests/shim.h stands in for this file alone.

#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#define BFC_DEVICE __device__ __forceinline__
#define BFC_ANYWHERE __host__ __device__ __forceinline__
#define BFC_UNROLL _Pragma("unroll")
#define BFC_PRAGMA(text) _Pragma(#text)
#define BFC_UNROLL_BY(count) BFC_PRAGMA(unroll(count))
#define BFC_ROLLED BFC_UNROLL_BY(1)

namespace bfc::cuda {

// The T at an address that is aligned for it.
template <class T>
BFC_DEVICE T& At(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

// At<T>(address) = value, for global memory, in one instruction. In an unrolled loop, nvcc 13.0 may
// split that assignment into a store for each word.
template <class T>
BFC_DEVICE void StoreWhole(void* address, const T& value) {
  if constexpr (sizeof(T) < 8) {
    At<T>(address) = value;
  } else {
    std::conditional_t<sizeof(T) == 8, uint2, uint4> bits;
    static_assert(sizeof bits == sizeof value && alignof(T) == sizeof(T));
    memcpy(&bits, &value, sizeof bits);
    __stwb(static_cast<decltype(bits)*>(address), bits);
  }
}

BFC_DEVICE float FromF16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
BFC_DEVICE uint16_t ToF16(float value) { return __half_as_ushort(__float2half_rn(value)); }
BFC_DEVICE uint16_t ToBF16(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// (word & mask) ^ flip. Given two constants, the compiler would spend two instructions.
BFC_DEVICE uint32_t MaskAndFlip(uint32_t word, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;"
      : "=r"(result)
      : "r"(word), "r"(mask), "r"(flip), "n"((0xf0 & 0xcc) ^ 0xaa));
  return result;
}

// Starts to fill 16 bytes of shared memory: `bytes` from global memory, and then zeros.
// Both addresses are multiples of 16.
BFC_DEVICE void StartCopy(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

// Makes a batch of this thread's copies since the last batch.
BFC_DEVICE void CloseBatch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest kPending.
template <int kPending>
BFC_DEVICE void AwaitBatches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// a - b in each bfloat16 half. sm_80 has only the fused form.
BFC_DEVICE uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(b), "r"(0xbf80bf80), "r"(a));
  return result;
}

// D += A B on the tensor cores, for A of [16, 8] words and B of [8, 8]. A word is a float32 with at
// most 11 significant bits, or with kPairs, two bfloat16 that are adjacent in depth.
// Lane 4 g + t holds a = A[g, t], A[g + 8, t], A[g, t + 4], A[g + 8, t + 4];  b = B[t, g],
// B[t + 4, g];  and d = D[g, 2 t], D[g, 2 t + 1], D[g + 8, 2 t], D[g + 8, 2 t + 1].
// See "Matrix Fragments" in the PTX ISA, for mma.m16n8k8 and mma.m16n8k16.
template <bool kPairs>
BFC_DEVICE void MultiplyTiles(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&d)[4]) {
#define BFC_MMA(shape, type)                                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kPairs) {
    BFC_MMA("m16n8k16", "bf16");
  } else {
    BFC_MMA("m16n8k8", "tf32");
  }
#undef BFC_MMA
}

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

template <int kThreads, class Kernel>
__global__ void __launch_bounds__(kThreads, Kernel::kResidentBlocks)
    Enter(const __grid_constant__ Kernel kernel, int64_t first_block) {
  extern __shared__ __align__(128) char shared[];
  kernel(first_block + blockIdx.x, At<typename Kernel::Shared>(shared));
}

template <int kThreads, class Kernel>
void LaunchGrid(cudaStream_t stream, Kernel kernel, int64_t first_block, unsigned blocks) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  const auto entry = Enter<kThreads, Kernel>;
  // Allowed while a graph is being captured. The setting is per device, so it is not cached.
  if (kBytes > 48 << 10) {
    Check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
          "reserve shared memory");
  }
  void* arguments[] = {&kernel, &first_block};
  Check(cudaLaunchKernel(entry, blocks, kThreads, arguments, kBytes, stream), "launch a kernel");
}

}  // namespace bfc::cuda
