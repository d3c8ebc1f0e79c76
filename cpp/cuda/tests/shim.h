// For tests: hardware.h and CUDA's built-ins, on the host. Each thread of a block is a fiber.
// It aborts on a misaligned access, and on a barrier or a shuffle that only some threads reach.

#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>

#define BFC_DEVICE inline
#define BFC_ANYWHERE inline
#define BFC_UNROLL
#define BFC_UNROLL_BY(count)
#define BFC_ROLLED

namespace bfc::cuda {
namespace emulation {

// What each lane gives to an instruction that the whole warp executes.
struct Offer {
  uint32_t words[6];
};

// Where in the source a thread waits.
struct Site {
  const char* file;
  int line;
};

[[noreturn]] void Fail(const char* message, Site site = {"", 0});
// Runs `body` in each of a block's threads.
void RunBlock(int threads, const std::function<void()>& body);
void AwaitBlock(Site site);
// Waits for the warp, and returns all 32 lanes' offers.
const Offer* Exchange(const Offer& mine, Site site);
void FinishBatches(int pending);
void Multiply(bool pairs, const Offer& operands, float (&d)[4], Site site);

template <class To, class From>
To BitCast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace emulation

#define BFC_CALLER emulation::Site site = {__builtin_FILE(), __builtin_LINE()}

struct Index {
  unsigned x;
};
inline Index threadIdx;

inline void __syncthreads(BFC_CALLER) { emulation::AwaitBlock(site); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes, BFC_CALLER) {
  using namespace emulation;
  if (mask != 0xffffffff) Fail("only shuffles of whole warps are emulated", site);
  Offer mine = {};
  std::memcpy(&mine, &value, sizeof value);
  std::memcpy(&value, Exchange(mine, site) + (threadIdx.x % 32 ^ lanes), sizeof value);
  return value;
}

using std::max;
inline float __uint_as_float(uint32_t bits) { return emulation::BitCast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return emulation::BitCast<uint32_t>(value); }
inline int __ffsll(long long value) { return __builtin_ffsll(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [=](int i) { return (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

template <class T>
T& At(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T)) emulation::Fail("misaligned access");
  return *static_cast<T*>(const_cast<void*>(address));
}

template <class T>
void StoreWhole(void* address, const T& value) {
  At<T>(address) = value;
}

inline float FromF16(uint16_t bits) { return emulation::BitCast<_Float16>(bits); }
inline uint16_t ToF16(float value) { return emulation::BitCast<uint16_t>(_Float16(value)); }
inline uint16_t ToBF16(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

inline float Half(uint32_t pair, int i) { return __uint_as_float(pair >> 16 * i << 16); }
inline uint32_t SubtractPairs(uint32_t a, uint32_t b) {
  return ToBF16(Half(a, 0) - Half(b, 0)) | uint32_t{ToBF16(Half(a, 1) - Half(b, 1))} << 16;
}

inline uint32_t MaskAndFlip(uint32_t word, uint32_t mask, uint32_t flip) {
  return (word & mask) ^ flip;
}

// A copy spoils its destination at once and lands as late as it may, so that a missing wait and a
// buffer reused too early both give wrong results.
void StartCopy(void* to, const void* from, int bytes);
void CloseBatch();
template <int kPending>
void AwaitBatches() {
  emulation::FinishBatches(kPending);
}

template <bool kPairs>
void MultiplyTiles(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&d)[4], BFC_CALLER) {
  emulation::Multiply(kPairs, {{a[0], a[1], a[2], a[3], b[0], b[1]}}, d, site);
}

template <int kThreads, class Kernel>
void LaunchGrid(const void*, const Kernel& kernel, int64_t first_block, unsigned blocks) {
  struct Memory {
    typename Kernel::Shared shared;
  };
  const auto memory = std::make_unique<Memory>();
  // Last to first, since a kernel may not count on any order.
  for (int64_t block = first_block + blocks - 1; block >= first_block; --block) {
    std::memset(static_cast<void*>(memory.get()), 0xff, sizeof(Memory));  // NaN in every type
    emulation::RunBlock(kThreads, [&] { kernel(block, memory->shared); });
  }
}

}  // namespace bfc::cuda
