// Loops of nothing but the kernels' multiplications. peak.py compiles them for the CPU at hand.

#define BFC_ISA peak
#if defined(__AVX512VNNI__)
#define BFC_HAS_avx512vnni
#elif defined(__AVXVNNI__) && !defined(__AVX512BW__)
#define BFC_HAS_avxvnni
#endif

#if defined(__AVX512BW__)
#include "cpu/isa/avx512.h"
#elif defined(__AVX2__)
#include "cpu/isa/avx2.h"
#elif defined(__aarch64__)
#include "cpu/isa/neon.h"
#else
#include "cpu/isa/portable.h"
#endif

namespace {

using namespace bfc::cpu::peak;

// Enough independent sums to hide the latency of every multiplier, and few enough for registers.
#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

// The compiler must take the value for unknown, so that it merges and hoists nothing.
template <class V>
inline void Hide(V& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

// Returns how many vectors it multiplied.
template <class V, class MultiplyAdd>
int64_t Repeat(int64_t rounds, V weights, MultiplyAdd multiply_add) {
  V sums[kSums] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 24") for (V& sum : sums) Hide(weights), sum = multiply_add(weights, sum);
  }
  _Pragma("GCC unroll 24") for (V& sum : sums) Hide(sum);
  return rounds * kSums;
}

}  // namespace

// Each returns how many multiplications it did.

extern "C" int64_t float32(int64_t rounds) {
  F32 x = F32{} + 0.7f;
  Hide(x);
  const auto step = [x](F32 w, F32 sum) { return Madd(w, x, sum); };
  return Repeat(rounds, x, step) * (sizeof x / sizeof(float));
}

extern "C" int64_t int8(int64_t rounds) {
  U32 bytes = U32{} + 0x35a17c93;
  Hide(bytes);
  const auto step = [x = ToIntX(bytes)](U32 w, U32 sum) { return IntMadd(w, x, sum); };
  return Repeat(rounds, bytes, step) * sizeof bytes;
}
