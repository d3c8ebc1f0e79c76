// The methods of panel_product.h that round x to int8, and multiply integers.

#pragma once

#include "cpu/kernels/panel_product.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kBlockSteps = kBlock / 4;

// A block of x. Takes the same steps as `round_activations` in Python, so that both round every
// value alike.
template <int kPlanes>
struct RoundedBlock {
  uint32_t words[kPlanes * kBlockSteps];
  float step;
  float minus_sum;  // of the codes, for taking offsets and zero points out of a product

  BFC_INLINE void Set(const float* x) {
    // Compared as integers, NaN is larger than infinity, and so is never lost.
    const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
    I32 sizes = {};
    BFC_UNROLL for (int i = 0; i < kBlock; i += kFloatLanes) {
      sizes = larger(sizes, LoadBits<I32>(x + i) & INT32_MAX);
    }
    const int32_t bits = Reduce(sizes, larger);
    if (bits >= 0x7f800000) {
      *this = {{}, __builtin_nanf(""), 0};
      return;
    }
    const float largest = LoadBits<float>(&bits), inverse = largest > 1e-36f ? 127 / largest : 0;
    F32 sum = {};
    int32_t codes[kBlock];
    BFC_UNROLL for (int i = 0; i < kBlock; i += kFloatLanes) {
      const F32 rounded = RoundToEven(Load<float>(x + i) * inverse);
      Store(codes + i, __builtin_convertvector(rounded, I32));
      sum += rounded;
    }
    int8_t bytes[kBlock];
    for (int i = 0; i < kBlock; ++i) bytes[i] = codes[i];
    __builtin_memcpy(words, bytes, kBlock);
    step = largest * static_cast<float>(1.0 / 127);
    minus_sum = -SumLanes(sum);
  }
};

// These integers stay below 2^24, so floats hold them exactly.
BFC_INLINE F32 ToFloats(U32 totals) { return __builtin_convertvector(I32(totals), F32); }

// Takes any zero points out of the sums, and applies the steps of x.
template <class X, int kRows, int kWidth>
BFC_INLINE void FinishTile(const X* x, const F32* zeros, F32 (&tile)[kRows][kWidth]) {
  if (zeros) {
    Fill(tile, [&](int r, int v) { return Madd(zeros[v], Splat(x[r].minus_sum), tile[r][v]); });
  }
  Fill(tile, [&](int r, int v) { return tile[r][v] * x[r].step; });
}

struct ByteBlock : RoundedBlock<kParts<IntKind>> {
  uint32_t start;  // for the sums: it cancels the excess

  BFC_INLINE void Set(const float* x) {
    RoundedBlock::Set(x);
    start = -Excess(reinterpret_cast<const int8_t*>(words), kBlock);
    SplitX<IntKind>(words, kBlockSteps, kBlockSteps);
  }
};

template <int kWidth>
struct ByteCodes {
  using Codes = TileCodes<8, kWidth>;
  using X = ByteBlock;

  const Codes w;

  template <int kRows>
  BFC_INLINE void Multiply(const X* x, F32 (&tile)[kRows][kWidth]) const {
    U32 sums[kRows][kWidth];
    Fill(sums, [&](int r, int) { return Splat(x[r].start); });
    BFC_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
      MultiplyTile<IntKind>([&](int r) { return SplatX<IntKind>(x[r].words + step, kBlockSteps); },
                            [&](int v) { return IntWeights(w.Words(v, step)); }, sums);
    }
    Fill(tile, [&](int r, int v) { return ToFloats(sums[r][v]); });
    FinishTile(x, w.zeros, tile);
  }
};

// A step's codes, a byte each. Flipping a code's top bit adds 8, which makes it unsigned.
template <class Codes>
BFC_INLINE U32 UnsignedNibbles(const Codes& w, int v, int step) {
  return (w.Words(v, step / 2) ^ 0x88888888) >> (step % 2 * 4) & 0x0f0f0f0f;
}

// For a few rows: 4-bit codes are unpacked in registers, as they are used.
template <int kWidth>
struct NibbleCodes {
  using Codes = TileCodes<4, kWidth>;
  using X = RoundedBlock<1>;

  const Codes w;

  static BFC_INLINE U32 MultiplyAdd(U32 w, U32 x, U32 sums) { return NibbleMadd(w, x, sums); }

  template <int kRows>
  BFC_INLINE void Multiply(const X* x, F32 (&tile)[kRows][kWidth]) const {
    U32 sums[kRows][kWidth];
    Clear(sums);
    BFC_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
      MultiplyTile<NibbleCodes>([&](int r) { return Splat(x[r].words[step]); },
                                [&](int v) { return UnsignedNibbles(w, v, step); }, sums);
    }
    Fill(tile, [&](int r, int v) {
      const F32 offset = w.zeros ? w.zeros[v] + 8 : Splat(8.0f);
      return Madd(offset, Splat(x[r].minus_sum), ToFloats(NibbleTotals(sums[r][v]))) * x[r].step;
    });
  }
};

constexpr uint32_t kOffsets = 0x01010101u * kUnsignedOffset;

struct UnsignedBlock : RoundedBlock<1> {
  BFC_INLINE void Set(const float* x) {
    RoundedBlock::Set(x);
    for (uint32_t& word : words) word ^= kOffsets;
  }
};

// For more rows: 4-bit codes are unpacked once, into L1. x86 takes only the signed side from
// memory, so here x is the unsigned one.
template <int kWidth>
struct UnpackedNibbles {
  using Codes = TileCodes<4, kWidth>;
  using X = UnsignedBlock;

  U32 codes[kBlockSteps][kWidth];
  U32 start[kWidth];  // for the sums: it cancels the offsets
  const F32* zeros;

  explicit BFC_INLINE UnpackedNibbles(const Codes& w) : zeros(w.zeros) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      U8 minus_sum = {};  // Eight codes fit in a byte.
      BFC_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
        const U8 code = U8(UnsignedNibbles(w, v, step)) - 8;
        codes[step][v] = U32(code), minus_sum -= code;
      }
      start[v] = NibbleMadd(Splat(kOffsets), U32(minus_sum), U32{});
    }
  }

  static BFC_INLINE U32 MultiplyAdd(U32 w, U32 x, U32 sums) { return NibbleMadd(x, w, sums); }

  template <int kRows>
  BFC_INLINE void Multiply(const X* x, F32 (&tile)[kRows][kWidth]) const {
    U32 sums[kRows][kWidth];
    Fill(sums, [&](int, int v) { return start[v]; });
    BFC_UNROLL for (int step = 0; step < kBlockSteps; ++step) {
      MultiplyTile<UnpackedNibbles>([&](int r) { return Splat(x[r].words[step]); },
                                    [&](int v) { return codes[step][v]; }, sums);
    }
    Fill(tile, [&](int r, int v) { return ToFloats(NibbleTotals(sums[r][v])); });
    FinishTile(x, zeros, tile);
  }
};

}  // namespace bfc::cpu::BFC_ISA
