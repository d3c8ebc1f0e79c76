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

// Sizes are the bits of floats without their signs. Compared as integers, NaN is larger than
// infinity, and so is never lost.
BFC_INLINE I32 SizesOf(F32 values) { return I32(values) & INT32_MAX; }
BFC_INLINE I32 Larger(I32 a, I32 b) { return a > b ? a : b; }

// These take the same steps as `round_activations` in Python, so that both round every value alike.
BFC_INLINE F32 InverseStep(I32 largest) {
  return F32(largest) > 1e-36f ? 127 / F32(largest) : F32{};
}
BFC_INLINE F32 StepFor(I32 largest) {
  return largest < 0x7f800000 ? F32(largest) * static_cast<float>(1.0 / 127)
                              : Splat(__builtin_nanf(""));
}
// The sum has no bits left for a fraction, and its low bits are then the integer. If the values
// that share a step are not all finite they mean nothing, and the step is NaN.
BFC_INLINE U32 CodesOf(F32 values, float inverse_step) {
  const F32 shifter = Splat(0x1.8p23f);
  return U32(values * inverse_step + shifter) - U32(shifter);
}

// Finds the largest size of x in each of the weights' groups, which may reach beyond a block. It
// reads a group once, for as many questions about it as come in a row.
struct LargestOfGroups {
  const QuantizedProduct& p;
  int64_t begin = 0, end = 0;  // of the last group, in x
  int32_t largest = 0;

  // For the group that holds `k`, in the row that starts at element `row` of x.
  BFC_INLINE int32_t At(int64_t row, int64_t k) {
    if (row + k < begin || row + k >= end) Read(row, k < p.group_size ? 0 : k - k % p.group_size);
    return largest;
  }

  __attribute__((noinline)) void Read(int64_t row, int64_t k) {
    begin = row + k, end = row + Min(k + p.group_size, p.depth);
    I32 sizes = {};
    WithElements<float>(p.x, [&](auto* x) BFC_INLINE_LAMBDA {
      ForVectors<float>(end - begin, [&](int64_t i, auto lanes) BFC_INLINE_LAMBDA {
        sizes = Larger(sizes, SizesOf(lanes.template Get<float>(x + begin + i)));
      });
    });
    largest = Reduce(sizes, [](I32 a, I32 b) { return Larger(a, b); });
  }
};

struct RoundedRun {
  uint32_t words[kRunSteps];
  float step[kRunHalves];
  uint32_t total[kRunHalves];  // of the codes
  uint32_t start[kRunHalves];  // for the sums: it cancels the excess
  float sum[kRunHalves];       // of the values, for offsets to multiply

  // Each block's largest size sets its step, unless `largest` gives one for each half.
  void Set(const QuantizedProduct& p, const float* x, const int32_t* largest = nullptr) {
    constexpr int kVectors = kHalfBlock / kFloatLanes;
    const auto other_half = [](auto v) { return Shuffle<Neighbours>(v, v); };
    for (int first = 0; first < kRunHalves; first += kFloatLanes, x += kFloatLanes * kHalfBlock) {
      I32 sizes[kFloatLanes] = {};
      BFC_UNROLL for (int half = 0; half < kFloatLanes; ++half) {
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const I32 size = SizesOf(Load<float>(x + half * kHalfBlock + v * kFloatLanes));
          sizes[half] = v ? Larger(sizes[half], size) : size;
        }
      }
      const I32 of_halves = CombineEach(sizes, [](I32 a, I32 b) { return Larger(a, b); });
      const I32 bits =
          largest ? LoadBits<I32>(largest + first) : Larger(of_halves, other_half(of_halves));
      float inverse[kFloatLanes];
      Store(inverse, InverseStep(bits));
      U32 totals[kFloatLanes] = {};
      BFC_UNROLL for (int half = 0; half < kFloatLanes; ++half) {
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int i = half * kHalfBlock + v * kFloatLanes;
          const U32 codes = CodesOf(Load<float>(x + i), inverse[half]);
          Store(reinterpret_cast<int8_t*>(words) + first * kHalfBlock + i, LowBytes(codes));
          totals[half] += codes;
        }
      }
      U32 codes = SumEach(totals);
      if (!GroupCursor::IsSplit(p)) codes += other_half(codes);
      const F32 steps = StepFor(bits);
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
