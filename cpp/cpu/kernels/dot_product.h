// Products of very few rows with dense [N, K] weights. Vectors run along the depth, so the weights
// go from memory to registers as they lie, and each result's lanes are added up once at the end.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// How many rows of weights a tile reads side by side.
template <class Kind>
constexpr int DotWidth(int rows) {
  const int fit = Kind::kTiles.dot.rows * Kind::kTiles.dot.width / rows;
  return fit >= kMemoryStreams ? kMemoryStreams : fit >= 4 ? 4 : fit;
}

// The block's columns are cut into kWidth runs, and a tile takes one column from each. That makes
// each stream long, which the hardware prefetches far better than neighbouring short rows.
template <class Kind, class Element, int kRows>
void AccumulateDots(const Product& p, const Block& block, const void* prepared, Sums sums) {
  using Word = typename Kind::Word;
  using V = typename Kind::V;
  constexpr int kWidth = DotWidth<Kind>(kRows), kCount = kLanes<Word>, kRun = kDepthRun<Kind>;
  const auto x = PreparedRows<Kind>(block, prepared);
  const auto weights = WeightRows<Element>(p, block);
  const Element* const end = WeightsEnd<Element>(p);
  const int64_t plane = Plane<Kind>(block);
  const int64_t columns = block.columns, run = CeilDiv(columns, kWidth);
  const int64_t whole = block.depth / kRun * kCount, rest = block.depth % kRun;

  for (int64_t first = 0; first < run; first += kCount) {
    V partial[kRows][kWidth][kCount];
    // Lanes past the end of a run add zero to the sums of the next run's first columns.
    const int count = Min(kCount, run - first);
    if (count < kCount) __builtin_memset(partial, 0, sizeof partial);
    for (int i = 0; i < count; ++i) {
      // Columns beyond the last repeat it. Their sums are zeroed before they are added.
      const auto column = [&](int c) { return weights[Min(c * run + first + i, columns - 1)]; };
      const Element* w[kWidth];
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) w[c] = column(c);
      V tile[kRows][kWidth];
      Clear(tile);
      for (int64_t k = 0; k < whole; k += kCount) {
        PrefetchStreams(w, k * Kind::kDepth, kRun);
        const auto load = [&](int c) { return Kind::AlongDepth(w[c] + k * Kind::kDepth); };
        MultiplyTile<Kind>([&](int r) { return InRegister(LoadX<Kind>(x[r] + k, plane)); },
                           [&](int c) { return kRows > 1 ? InRegister(load(c)) : load(c); }, tile);
      }
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
        BFC_UNROLL for (int r = 0; r < kRows; ++r) partial[r][c][i] = tile[r][c];
      }
      for (int c = 0; rest && c < kWidth; ++c) {
        RowEnd<Kind> last;
        last.Read(column(c) + whole * Kind::kDepth, rest, end);
        const V tail = Kind::AlongDepth(last.values);
        BFC_UNROLL for (int r = 0; r < kRows; ++r) {
          V& sum = partial[r][c][i];
          sum = Kind::MultiplyAdd(tail, LoadX<Kind>(x[r] + whole, plane), sum);
        }
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kWidth && c * run + first < columns; ++c) {
        Word* to = RowsOf<Word>(sums)[r] + c * run + first;
        Store(to,
              Load<Word>(to) + KeepFirst<Word>(SumEach(partial[r][c]), columns - c * run - first));
      }
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
