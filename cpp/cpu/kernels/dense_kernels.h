// Picks among the kernels for dense weights, in any kind of arithmetic.

#pragma once

#include "cpu/kernels/dot_product.h"
#include "cpu/kernels/lane_product.h"
#include "cpu/kernels/row_major_product.h"

namespace bfc::cpu::BFC_ISA {

// Leaves `finish` to the caller.
template <class Kind, class Element>
ProductKernel DenseKernel(const Product& p, int64_t rows) {
  using Word = typename Kind::Word;
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(Word);
  kernel.prepare = PrepareRows<Kind>;
  kernel.add = AddSums<Word>;
  kernel.column_step = Max(kStripColumns<Kind>, 64);
  kernel.depth_step = kStreams;
  kernel.reach = Reach::kWide;
  kernel.accumulate =
      p.transpose_w ? AccumulateTransposed<Kind, Element> : AccumulateRowMajor<Kind, Element>;
  // Rare pairs of types, such as narrow weights in a float64 product, stop at the general kernels.
  if constexpr (sizeof(Word) == 4 || sizeof(Element) == 8) {
    if (!p.transpose_w && rows <= kOuterTile.rows && p.columns > 64) {
      WithConstant<kOuterTile.rows>(
          rows, [&](auto count) { kernel.accumulate = AccumulateStreams<Kind, Element, count>; });
      kernel.reach = Reach::kWholeRows;
    } else if (p.transpose_w && rows <= Kind::kDot.rows) {
      WithConstant<Kind::kDot.rows>(rows, [&](auto count) {
        kernel.accumulate = AccumulateDots<Kind, Element, count>;
        kernel.column_step = DotWidth<Kind>(count) * kLanes<Word>;
      });
      kernel.reach = Reach::kAny;
    } else if (p.transpose_w && rows <= kMaxLaneRows<Kind>) {
      WithConstant<kMaxRowVectors>(CeilDiv(rows, kLanes<Word>), [&](auto count) {
        kernel.prepare = PrepareLanes<Kind, count>;
        kernel.accumulate = AccumulateLanes<Kind, Element, count>;
      });
      kernel.column_step = kLaneColumnStep;
      kernel.reach = Reach::kAny;
    }
  }
  if (kernel.reach == Reach::kWide && rows <= kFewRows)
    kernel.short_depth = 2 * kPackedSteps * Kind::kDepth;
  return kernel;
}

}  // namespace bfc::cpu::BFC_ISA
