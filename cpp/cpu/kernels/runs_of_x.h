// Reads x for products with quantized weights, and rounds it to int8. It works on runs of several
// blocks, whose largest values and sums then fill the lanes of a vector.

#pragma once

#include "cpu/kernels/panels.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kRunBlocks = 8, kRunDepth = kRunBlocks * kBlock, kRunSteps = kRunBlocks * kBlockSteps;
// Groups are at least half a block, so whatever belongs to a group is kept for each half. Where a
// block is not split between two groups, its first half speaks for all of it.
constexpr int kHalfBlock = kBlock / 2, kRunHalves = 2 * kRunBlocks;

// These integers stay below 2^24, so floats hold them exactly.
BFC_INLINE F32 ToFloats(U32 totals) { return __builtin_convertvector(I32(totals), F32); }

// Takes the same steps as `round_activations` in Python, so that both round every value alike.
struct RoundedRun {
  uint32_t words[kRunSteps];
  float step[kRunHalves];
  uint32_t total[kRunHalves];  // of the codes
  uint32_t start[kRunHalves];  // for the sums: it cancels the excess
  float sum[kRunHalves];       // of the values, for offsets to multiply

  void Set(const QuantizedProduct& p, const float* x) {
    constexpr int kVectors = kHalfBlock / kFloatLanes;
    // Compared as integers, NaN is larger than infinity, and so is never lost.
    const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
    const auto other_half = [](auto v) { return Shuffle<Neighbours>(v, v); };
    for (int first = 0; first < kRunHalves; first += kFloatLanes, x += kFloatLanes * kHalfBlock) {
      I32 sizes[kFloatLanes] = {};
      BFC_UNROLL for (int half = 0; half < kFloatLanes; ++half) {
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const I32 size = LoadBits<I32>(x + half * kHalfBlock + v * kFloatLanes) & INT32_MAX;
          sizes[half] = v ? larger(sizes[half], size) : size;
        }
      }
      const I32 of_halves = CombineEach(sizes, larger);
      const I32 bits = larger(of_halves, other_half(of_halves));
      const F32 largest = F32(bits);
      float inverse[kFloatLanes];
      Store(inverse, largest > 1e-36f ? 127 / largest : F32{});
      U32 totals[kFloatLanes] = {};
      BFC_UNROLL for (int half = 0; half < kFloatLanes; ++half) {
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int i = half * kHalfBlock + v * kFloatLanes;
          // The sum has no bits left for a fraction, and its low bits are then the integer. If the
          // block is not finite they mean nothing, and its step is NaN.
          const F32 shifter = Splat(0x1.8p23f);
          const U32 codes = U32(Load<float>(x + i) * inverse[half] + shifter) - U32(shifter);
          Store(reinterpret_cast<int8_t*>(words) + first * kHalfBlock + i, LowBytes(codes));
          totals[half] += codes;
        }
      }
      U32 codes = SumEach(totals);
      if (!GroupCursor::IsSplit(p)) codes += other_half(codes);
      const F32 steps =
          bits < 0x7f800000 ? largest * static_cast<float>(1.0 / 127) : Splat(__builtin_nanf(""));
      Store(step + first, steps);
      Store(total + first, codes);
      Store(start + first, -codes * kUnsignedOffset);
      Store(sum + first, ToFloats(codes) * steps);
    }
  }
};

// Calls `use(row, k, values)` with each run of the block's x, which zeros pad to its full length.
template <class Use>
BFC_INLINE void ForRunsOfX(const Product& p, const Block& block, Use use) {
  const int64_t first = XOffset(p, block);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t k = 0; k < block.depth; k += kRunDepth) {
      const int64_t count = Min(kRunDepth, block.depth - k), offset = first + row * p.depth + k;
      alignas(kCacheLine) float copy[kRunDepth];
      const bool is_ready = p.x.type == Type::kF32 && count == kRunDepth;
      if (!is_ready) {
        Convert(p.x, offset, count, copy);
        for (int64_t i = RoundUp(count, kFloatLanes); i < kRunDepth; i += kFloatLanes) {
          Store(copy + i, F32{});
        }
      }
      use(row, k, is_ready ? static_cast<const float*>(p.x.data) + offset : copy);
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
