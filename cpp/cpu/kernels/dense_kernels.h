// Picks among the kernels for dense weights, in any kind of arithmetic.

#pragma once

#include "cpu/kernels/band_product.h"
#include "cpu/kernels/dot_product.h"
#include "cpu/kernels/lane_product.h"
#include "cpu/kernels/mixed_product.h"
#include "cpu/kernels/narrow_product.h"
#include "cpu/kernels/packed_weights.h"

namespace bfc::cpu::BFC_ISA {

// Packing the weights pays with fewer rows in a small layer than in a large one, because the band
// and lane kernels rearrange x and the sums instead.
template <class Kind>
int64_t MaxBandRows(const Product& p) {
  if (p.columns <= 64 || p.depth < 24) return 0;
  return Min((p.columns / 16 + 4) / Min(Kind::kDepth, 2), Kind::kTiles.most_band_rows);
}
template <class Kind>
int64_t MaxLaneRows(const Product& p) {
  const int64_t most = Clamp(Min(p.depth, p.columns) / 4, 32, Kind::kTiles.most_lane_rows);
  // Where a row has several lanes they are added up at the end, which a short depth cannot repay.
  return Lanes<Kind>::kCell == 1 ? most : Min(most, p.depth / 12 + 4);
}

template <class Kind, class Element, auto kFinish>
ProductKernel DenseKernel(const Product& p, int64_t rows) {
  using Word = typename Kind::Word;
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(Word);
  kernel.column_step = Max(kStripColumns<Kind>, 64);
  kernel.depth_step = 8;
  kernel.reach = Reach::kWide;
  kernel.prepare = PrepareRows<Kind>;
  kernel.accumulate =
      p.transpose_w ? AccumulateTransposed<Kind, Element> : AccumulateRowMajor<Kind, Element>;
  kernel.add = AddSums<Word>;
  kernel.finish = kFinish;
  // Rare pairs of types, such as narrow weights in a float64 product, stop at the general kernels.
  if constexpr (sizeof(Word) == 4 || sizeof(Element) == 8) {
    // These tests use the product's rows, not the block's. A product of many rows can have short
    // blocks too, and is still faster with packed weights.
    if (!p.transpose_w && p.rows <= MaxBandRows<Kind>(p)) {
      kernel.depth_step = Bands<Kind>::kStreams;
      kernel.reach = Reach::kWholeRows;
      kernel.prepare = Bands<Kind>::Prepare;
      kernel.accumulate = Bands<Kind>::template Accumulate<Element>;
      kernel.finish = Bands<Kind>::template Finish<kFinish>;
    } else if (p.transpose_w && p.rows <= Kind::kTiles.dot.rows) {
      WithConstant<Kind::kTiles.dot.rows>(rows, [&](auto count) {
        kernel.accumulate = AccumulateDots<Kind, Element, count>;
        kernel.column_step = DotWidth<Kind>(count) * kLanes<Word>;
      });
      kernel.finest_step = Min(kernel.column_step, 8);
      kernel.reach = Reach::kAny;
    } else if (p.transpose_w && p.rows <= MaxLaneRows<Kind>(p)) {
      kernel.column_step = Lanes<Kind>::kWidth * kLanes<Word>;
      kernel.reach = Reach::kAny;
      // Every few columns read all of x, so it has to stay in L2.
      if (kLargeL2) kernel.short_depth = (512 << 10) / (rows * Lanes<Kind>::kValueBytes);
      kernel.prepare = Lanes<Kind>::Prepare;
      kernel.accumulate = Lanes<Kind>::template Accumulate<Element>;
      if (Mixed<Kind>::Suits(rows)) {
        kernel.prepare = Mixed<Kind>::Prepare;
        WithConstant<Mixed<Kind>::kMaxDots>(rows % kLaneRows<Kind>, [&](auto count) {
          kernel.accumulate = Mixed<Kind>::template Accumulate<Element, count>;
        });
      }
    }
  }
  if constexpr (std::is_same_v<Kind, FloatKind<float>>) {
    if (Narrow<Kind>::Suits(p)) kernel.accumulate = Narrow<Kind>::template Accumulate<Element>;
  }
  if (kernel.reach == Reach::kWide && rows <= kFewRows) kernel.short_depth = 512;
  return kernel;
}

}  // namespace bfc::cpu::BFC_ISA
