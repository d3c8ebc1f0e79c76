// Products of few rows with [K, N] weights of few columns, such as a head's values in attention.
// Such weights are already laid out much like a strip, so they are multiplied where they lie.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

template <class Kind>
struct Narrow {
  using Word = typename Kind::Word;
  static constexpr int kWidth = 4, kColumns = kWidth * kLanes<Word>;
  static constexpr int kRows = Kind::kTiles.outer.rows * Kind::kTiles.outer.width / kWidth;
  // So many rows of weights stay in L1 while the tiles pass, and so many more are on their way.
  static constexpr int kSteps = 16;

  static bool Suits(const Product& p) {
    return !p.transpose_w && p.rows <= kFewRows && p.columns <= 64 && p.columns % kColumns == 0;
  }

  template <int kCount, class Element>
  static __attribute__((noinline)) void Multiply(Rows<const Word> x, Rows<const Element> w,
                                                 int64_t steps, Rows<Word> sums) {
    constexpr int kBytes = kColumns * sizeof(Element);
    typename Kind::V tile[kCount][kWidth];
    Clear(tile);
    for (int64_t k = 0; k < steps; ++k) {
      BFC_UNROLL for (int i = 0; i < kBytes; i += kCacheLine) {
        PrefetchWeights(Address(w[k]) + kSteps * w.stride * sizeof(Element) + i);
      }
      MultiplyTile<Kind>([&](int r) { return Splat(x[r][k]); },
                         [&](int v) { return Load<Word>(w[k] + v * kLanes<Word>); }, tile);
    }
    BFC_UNROLL for (int r = 0; r < kCount; ++r) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        Word* to = sums[r] + v * kLanes<Word>;
        Store(to, Load<Word>(to) + tile[r][v]);
      }
    }
  }

  template <class Element>
  static void Accumulate(const Product& p, const Block& block, const void* prepared, Sums sums) {
    const auto x = PreparedRows<Kind>(block, prepared);
    const auto weights = WeightRows<Element>(p, block);
    for (int64_t k = 0; k < block.depth; k += kSteps) {
      for (int64_t column = 0; column < block.columns; column += kColumns) {
        ForRowTiles<kRows>(0, block.rows, [&](int row, auto count) {
          Multiply<count>(x.From(row, k), weights.From(k, column), Min(kSteps, block.depth - k),
                          RowsOf<Word>(sums).From(row, column));
        });
      }
    }
  }
};

}  // namespace bfc::cpu::BFC_ISA
