// The methods of panel_product.h that round x to int8, and multiply integers.

#pragma once

#include "cpu/kernels/panel_product.h"

namespace bfc::cpu::BFC_ISA {

// A block of one row of x.
template <int kPlanes>
struct RoundedBlock {
  uint32_t words[kPlanes * kBlockSteps];
  float step;
  // Each is for the group that ends with that half of the block.
  float minus_codes[2];  // their negated sum, for taking zero points out of a product
  float sum[2];          // of the values, for offsets to multiply

  BFC_INLINE void Set(const RoundedRun& run, int block) {
    // memcpy might store half vectors, and a load of a whole one would then stall.
    ForVectors<uint32_t>(kBlockSteps, [&](int64_t i, auto lanes) {
      lanes.Put(words + i, lanes.template Get<uint32_t>(run.words + block * kBlockSteps + i));
    });
    step = run.step[2 * block];
    BFC_UNROLL for (int half = 0; half < 2; ++half) {
      minus_codes[half] = static_cast<int32_t>(-run.total[2 * block + half]);
      sum[half] = run.sum[2 * block + half];
    }
  }
};

// What the methods share: the walk over a block's steps and groups. A method gives `Start(x, half,
// v)`, the sums at the start of the group that ends with that half; `Step<step>(x, sums)`; and
// `Totals(sums)`, which are the exact products as int32.
template <int kRows, class Method, class Add>
BFC_INLINE void MultiplyIntegers(const Method& method, const typename Method::X* x, Add add) {
  constexpr int kWidth = Method::Tile::kWidth;
  U32 sums[kRows][kWidth];
  const auto start = [&](int half) BFC_INLINE_LAMBDA {
    Fill(sums, [&](int r, int v) { return method.Start(x[r], half, v); });
  };
  const auto finish = [&](int half) BFC_INLINE_LAMBDA {
    F32 tile[kRows][kWidth];
    Fill(tile, [&](int r, int v) { return ToFloats(method.Totals(sums[r][v])); });
    if (const auto* zeros = method.w.zeros) {
      Fill(tile, [&](int r, int v) {
        return Madd(zeros[half][v], Splat(x[r].minus_codes[half]), tile[r][v]);
      });
    }
    Fill(tile, [&](int r, int v) { return tile[r][v] * x[r].step; });
    add(half, tile);
  };
  const auto step = [&](auto number) BFC_INLINE_LAMBDA { method.template Step<number>(x, sums); };
  start(!method.w.is_split);
  ForSteps<0, kBlockSteps / 2>(step);
  if (method.w.is_split) finish(0), start(1);
  ForSteps<kBlockSteps / 2, kBlockSteps>(step);
  finish(1);
}

struct ByteBlock : RoundedBlock<kParts<IntKind>> {
  uint32_t start[2];  // for the sums: it cancels the excess

  BFC_INLINE void Set(const QuantizedProduct& p, const RoundedRun& run, int block) {
    RoundedBlock::Set(run, block);
    const auto* codes = reinterpret_cast<const int8_t*>(run.words) + block * kBlock;
    start[0] = GroupCursor::IsSplit(p) ? -Excess(codes, kBlock / 2) : 0;
    start[1] = -Excess(codes, kBlock) - start[0];
    SplitX<IntKind>(words, kBlockSteps, kBlockSteps);
  }
};

// For values that may take all of an int8: 8-bit codes, and tables.
template <class Packed, int kWidth>
struct WideValues {
  using Tile = TileCodes<Packed, kWidth>;
  using X = ByteBlock;

  const Tile& w;

  BFC_INLINE U32 Start(const X& x, int half, int) const { return Splat(x.start[half]); }
  BFC_INLINE U32 Totals(U32 sums) const { return sums; }

  template <int kStep, int kRows>
  BFC_INLINE void Step(const X* x, U32 (&sums)[kRows][kWidth]) const {
    const auto values = [&](int v) BFC_INLINE_LAMBDA {
      return IntWeights(Packed::template Values<kStep>(w.Words(v), w.table));
    };
    MultiplyTile<IntKind>([&](int r) { return SplatX<IntKind>(x[r].words + kStep, kBlockSteps); },
                          values, sums);
  }

  template <int kRows, class Add>
  BFC_INLINE void Multiply(const X* x, Add add) const {
    MultiplyIntegers<kRows>(*this, x, add);
  }
};

// `kBits` is that of the codes, which the method multiplies with kHalfRange added.
template <int kBits>
struct SmallBlock : RoundedBlock<1> {
  uint32_t start[2];  // for the sums: it takes that out again

  BFC_INLINE void Set(const QuantizedProduct&, const RoundedRun& run, int block) {
    RoundedBlock::Set(run, block);
    BFC_UNROLL for (int half = 0; half < 2; ++half) {
      start[half] = -run.total[2 * block + half] << (kBits - 1);
    }
  }
};

// For a few rows and up to 7 bits: codes are unpacked in registers, as they are used.
template <class Packed, int kWidth>
struct SmallValues {
  using Tile = TileCodes<Packed, kWidth>;
  using X = SmallBlock<Packed::kBits>;
  // Sums of 16 bits hold this many steps, and are then added to those of 32.
  static constexpr int kRun = Max(kBlockSteps >> (Packed::kBits - 4), 1);

  const Tile& w;

  static BFC_INLINE U32 MultiplyAdd(U32 w, U32 x, U32 sums) { return NibbleMadd(w, x, sums); }

  template <int kRows, class Add>
  BFC_INLINE void Multiply(const X* x, Add add) const {
    U32 narrow[kRows][kWidth];
    Walk<kRows> walk{w, narrow};
    MultiplyIntegers<kRows>(walk, x, add);
  }

  template <int kRows>
  struct Walk {
    using Tile = SmallValues::Tile;
    using X = SmallValues::X;

    const Tile& w;
    U32 (&narrow)[kRows][kWidth];

    BFC_INLINE U32 Start(const X& x, int half, int) const { return Splat(x.start[half]); }
    BFC_INLINE U32 Totals(U32 sums) const { return sums; }

    template <int kStep>
    BFC_INLINE void Step(const X* x, U32 (&sums)[kRows][kWidth]) const {
      const auto multiply = [&](auto& to) BFC_INLINE_LAMBDA {
        MultiplyTile<SmallValues>(
            [&](int r) { return Splat(x[r].words[kStep]); },
            [&](int v) BFC_INLINE_LAMBDA { return Packed::template Unsigned<kStep>(w.Words(v)); },
            to);
      };
      if constexpr (kNibbleSumBits == 32) return multiply(sums);
      if (kStep % kRun == 0 || (kStep == 4 && w.is_split)) Clear(narrow);
      multiply(narrow);
      if (kStep % kRun == kRun - 1 || (kStep == 3 && w.is_split)) {
        Fill(sums, [&](int r, int v) { return sums[r][v] + NibbleTotals(narrow[r][v]); });
      }
    }
  };
};

constexpr uint32_t kOffsets = kEachByte * kUnsignedOffset;

struct UnsignedBlock : RoundedBlock<1> {
  BFC_INLINE void Set(const QuantizedProduct&, const RoundedRun& run, int block) {
    RoundedBlock::Set(run, block);
    for (uint32_t& word : words) word ^= kOffsets;
  }
};

// For more rows: 4-bit codes are unpacked once, into L1. x86 takes only the signed side from
// memory, so here x is the unsigned one.
template <int kWidth>
struct UnpackedNibbles {
  using Tile = TileCodes<NibbleCodes, kWidth>;
  using X = UnsignedBlock;

  const Tile& w;
  U32 codes[kBlockSteps][kWidth];
  U32 start[2][kWidth];  // for the sums: it cancels the offsets

  explicit BFC_INLINE UnpackedNibbles(const Tile& tile) : w(tile) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      U8 minus_sums[2] = {};  // Eight codes fit in a byte.
      ForSteps<0, kBlockSteps>([&](auto step) BFC_INLINE_LAMBDA {
        codes[step][v] = NibbleCodes::Values<step>(w.Words(v), w.table);
        minus_sums[step / 4] -= U8(codes[step][v]);
      });
      const auto offsets = [](U8 sums) { return NibbleMadd(Splat(kOffsets), U32(sums), U32{}); };
      if (w.is_split) start[0][v] = offsets(minus_sums[0]);
      start[1][v] = offsets(w.is_split ? minus_sums[1] : minus_sums[0] + minus_sums[1]);
    }
  }

  static BFC_INLINE U32 MultiplyAdd(U32 w, U32 x, U32 sums) { return NibbleMadd(x, w, sums); }
  BFC_INLINE U32 Start(const X&, int half, int v) const { return start[half][v]; }
  BFC_INLINE U32 Totals(U32 sums) const { return NibbleTotals(sums); }

  template <int kStep, int kRows>
  BFC_INLINE void Step(const X* x, U32 (&sums)[kRows][kWidth]) const {
    MultiplyTile<UnpackedNibbles>([&](int r) { return Splat(x[r].words[kStep]); },
                                  [&](int v) { return codes[kStep][v]; }, sums);
  }

  template <int kRows, class Add>
  BFC_INLINE void Multiply(const X* x, Add add) const {
    MultiplyIntegers<kRows>(*this, x, add);
  }
};

}  // namespace bfc::cpu::BFC_ISA
