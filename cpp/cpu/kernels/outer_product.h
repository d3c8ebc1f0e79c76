// Products whose vectors run along the columns: each step broadcasts one word of x and multiplies
// it by a row of weights. This streams [K, N] weights for few rows, and does every format for many.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// A strip is the columns of one register tile, widened and laid end to end, to stay in L1.
template <class Kind>
constexpr int kStripColumns = kOuterTile.width * kLanes<typename Kind::Word>;
template <class Kind>
constexpr int kStripSteps = Min(256, (16 << 10) / (kOuterTile.width * kVectorBytes));
template <class Kind>
using Strip = typename Kind::V[kStripSteps<Kind>][kOuterTile.width];

// sums += x . w, where `weights(step, v)` gives the v-th vector of a step.
template <class Kind, int kRows, int kWidth, class Weights, class Word = typename Kind::Word>
BFC_INLINE void OuterTile(Rows<const Word> x, Weights weights, int64_t steps, Rows<Word> sums) {
  using V = typename Kind::V;
  V tile[kRows][kWidth];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) tile[r][v] = V{};
  }
  _Pragma("GCC unroll 4") for (int64_t step = 0; step < steps; ++step) {
    V w[kWidth];
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) w[v] = weights(step, v);
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = Splat(LoadBits<Word>(x[r] + step));
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) tile[r][v] =
          Kind::MultiplyAdd(w[v], value, tile[r][v]);
    }
  }
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      Word* to = sums[r] + v * kLanes<Word>;
      Store(to, Load<Word>(to) + tile[r][v]);
    }
  }
}

template <class Kind, int kRows, class Word = typename Kind::Word>
__attribute__((noinline)) void StripTile(Rows<const Word> x, const Strip<Kind>& strip,
                                         int64_t steps, Rows<Word> sums) {
  OuterTile<Kind, kRows, kOuterTile.width>(
      x, [&](int64_t step, int v) { return strip[step][v]; }, steps, sums);
}

// The cache lines of weights that a later strip will read: `runs` runs of `lines`, `stride` bytes
// apart. They are fetched a few at a time between tiles, so that memory works while we multiply.
struct Upcoming {
  uintptr_t address = 0;
  int64_t stride = 0;
  int runs = 0, lines = 0;
  int line = 0;

  BFC_INLINE void Fetch(int count) {
    for (; count > 0 && runs > 0; --count) {
      Prefetch(address + line * kCacheLine);
      if (++line == lines) line = 0, --runs, address += stride;
    }
  }
};

// Multiplies the rows from `first` on by a strip.
template <class Kind, class Word = typename Kind::Word>
BFC_INLINE void StripTiles(Rows<const Word> x, int first, int rows, const Strip<Kind>& strip,
                           int64_t steps, Rows<Word> sums, Upcoming upcoming, int share) {
  ForRowTiles<kOuterTile.rows>(first, rows, [&](int row, auto count) {
    upcoming.Fetch(share);
    StripTile<Kind, count>(x.From(row, 0), strip, steps, sums.From(row, 0));
  });
}

// Any format: `weights.Pack(k, depth, column, strip)` fills a strip, and
// `weights.Lines(k, depth, column)` says what that will read.
template <class Kind, class Weights>
void PackedProduct(const Block& block, const void* prepared, const Weights& weights, Sums sums) {
  constexpr int kColumns = kStripColumns<Kind>, kDepth = kStripSteps<Kind> * Kind::kDepth;
  const auto x = PreparedRows<Kind>(block, prepared);
  const int tiles = CeilDiv(block.rows, kOuterTile.rows);
  alignas(kCacheLine) Strip<Kind> strip;
  for (int64_t k = 0; k < block.depth; k += kDepth) {
    const int64_t depth = Min(kDepth, block.depth - k);
    for (int64_t column = 0; column < block.columns; column += kColumns) {
      weights.Pack(k, depth, column, strip);
      const Upcoming next = column + kColumns < block.columns
                                ? weights.Lines(k, depth, column + kColumns)
                                : weights.Lines(k + depth, depth, 0);
      StripTiles<Kind>(x.From(0, k / Kind::kDepth), 0, block.rows, strip,
                       CeilDiv(depth, Kind::kDepth),
                       RowsOf<typename Kind::Word>(sums).From(0, column), next,
                       CeilDiv(next.runs * next.lines, tiles));
    }
  }
}

// Fills `steps` of a strip, rounded up to a vector, from `weights(column, step)`, which gives a
// vector along the depth.
template <class Kind, class Weights>
BFC_INLINE void PackTransposed(Weights weights, int64_t first, int64_t steps, Strip<Kind>& strip) {
  constexpr int kCount = kLanes<typename Kind::Word>;
  for (int v = 0; v < kOuterTile.width; ++v) {
    for (int64_t step = first; step < steps; step += kCount) {
      typename Kind::V square[kCount];
      BFC_UNROLL for (int i = 0; i < kCount; ++i) square[i] = weights(v * kCount + i, step);
      Transpose(square);
      BFC_UNROLL for (int i = 0; i < kCount; ++i) strip[step + i][v] = square[i];
    }
  }
}

// Dense [N, K] weights, for PackedProduct.
template <class Kind, class Element>
struct TransposedWeights {
  Rows<const Element> w;
  int64_t columns;

  void Pack(int64_t k, int64_t depth, int64_t column, Strip<Kind>& strip) const {
    constexpr int kRun = kLanes<typename Kind::Word> * Kind::kDepth;
    // Columns beyond the last repeat it. Their sums are never stored.
    const Element* rows[kStripColumns<Kind>];
    for (int i = 0; i < kStripColumns<Kind>; ++i) rows[i] = w[Min(column + i, columns - 1)] + k;
    const int64_t whole = depth / kRun * kRun, steps = whole / Kind::kDepth;
    PackTransposed<Kind>(
        [&](int i, int64_t step) { return Kind::AlongDepth(rows[i] + step * Kind::kDepth); }, 0,
        steps, strip);
    if (whole == depth) return;
    Element ends[kStripColumns<Kind>][kRun] = {};
    for (int i = 0; i < kStripColumns<Kind>; ++i) {
      __builtin_memcpy(ends[i], rows[i] + whole, (depth - whole) * sizeof(Element));
    }
    PackTransposed<Kind>([&](int i, int64_t) { return Kind::AlongDepth(ends[i]); }, steps,
                         steps + 1, strip);
  }

  Upcoming Lines(int64_t k, int64_t depth, int64_t column) const {
    constexpr int64_t kBytes = sizeof(Element);
    return {Address(w.data) + (column * w.stride + k) * kBytes, w.stride * kBytes,
            kStripColumns<Kind>, static_cast<int>(CeilDiv(depth * kBytes, kCacheLine))};
  }
};

template <class Kind, class Element>
void AccumulateTransposed(const Product& p, const Block& block, const void* x, Sums sums) {
  const TransposedWeights<Kind, Element> weights = {WeightRows<Element>(p, block), block.columns};
  PackedProduct<Kind>(block, x, weights, sums);
}

}  // namespace bfc::cpu::BFC_ISA
