// Products of dense [N, K] weights with a row count just past a whole number of vectors. The lane
// kernel multiplies a vector of rows at once, so with eight in each, 17 rows would cost as much
// as 24. Instead the dot kernel takes the last few rows. It follows the lane kernel through the
// columns, a run at a time, while their weights are still in cache.

#pragma once

#include "cpu/kernels/dot_product.h"
#include "cpu/kernels/lane_product.h"

namespace bfc::cpu::BFC_ISA {

template <class Kind>
struct Mixed {
  using Word = typename Kind::Word;
  static constexpr int kRows = kLaneRows<Kind>, kMaxDots = Max(kRows * 3 / 8, 1);

  // Where a vector holds only four rows and the product has few of them, one more vector costs less
  // than the dot kernel's second pass over the weights.
  static BFC_INLINE bool Suits(int64_t rows) {
    return rows > kLanes<Word> && rows % kRows != 0 && rows % kRows <= kMaxDots;
  }

  struct Parts {
    Block lanes, dots;
    int64_t offset;  // of the dots' part of x, in words
  };
  static BFC_INLINE Parts Cut(const Block& block) {
    Block lanes = block, dots = block;
    dots.rows = block.rows % kRows, lanes.rows -= dots.rows, dots.row += lanes.rows;
    return {lanes, dots, kParts<Kind> * Plane<Kind>(lanes)};
  }

  static void Prepare(const Product& p, const Block& block, void* x) {
    const auto [lanes, dots, offset] = Cut(block);
    Lanes<Kind>::Prepare(p, lanes, x);
    PrepareRows<Kind>(p, dots, static_cast<Word*>(x) + offset);
  }

  template <class Element, int kDots>
  static void Accumulate(const Product& p, const Block& block, const void* x, Sums sums) {
    constexpr int kColumns = 4 * Lanes<Kind>::kWidth * kLanes<Word>;
    auto [lanes, dots, offset] = Cut(block);
    for (int64_t first = 0; first < block.columns; first += kColumns) {
      lanes.column = dots.column = block.column + first;
      lanes.columns = dots.columns = Min(kColumns, block.columns - first);
      const Rows<Word> to = RowsOf<Word>(sums).From(0, first);
      Lanes<Kind>::template Accumulate<Element>(p, lanes, x, {to[0], sums.stride});
      AccumulateDots<Kind, Element, kDots>(p, dots, static_cast<const Word*>(x) + offset,
                                           {to[lanes.rows], sums.stride});
    }
  }
};

}  // namespace bfc::cpu::BFC_ISA
