// Products with dense [K, N] weights, which are read once, a band of rows at a time.

#pragma once

#include "cpu/kernels/outer_product.h"

namespace bfc::cpu::BFC_ISA {

// How many rows of weights make a band. Memory is fastest with few streams, but each band costs a
// pass over the sums, which more rows of x make dearer.
BFC_INLINE int64_t BandDepth(const Product& p, int64_t rows, int64_t most) {
  if (p.columns <= 64) return most;  // The rows are so short that the band is one stream.
  return Min(rows <= 2 ? 8 : rows <= kOuterTile.rows ? 16 : RoundUp(2 * rows, 32), most);
}

template <class Kind, class Element, class Word = typename Kind::Word>
struct Band {
  using V = typename Kind::V;
  static constexpr int kColumns = kStripColumns<Kind>;
  static constexpr int64_t kBytes = sizeof(Element);

  Rows<const Word> x;
  Rows<const Element> w;
  Rows<Word> sums;
  int64_t depth, columns;

  BFC_INLINE V At(int64_t step, int64_t column) const {
    return Kind::AcrossRows(w[step * Kind::kDepth] + column, w.stride);
  }

  // Where to prefetch for `column`, in bytes from it: further along the band, or in the next one.
  BFC_INLINE int64_t Ahead(int64_t column, int64_t bytes) const {
    return bytes +
           (column * kBytes + bytes < columns * kBytes ? 0 : (depth * w.stride - columns) * kBytes);
  }

  // One tile holds all the rows, so the weights go straight to registers. Returns the columns done.
  template <int kRows>
  __attribute__((noinline)) int64_t Stream() const {
    constexpr int kWidth =
        kRows * 4 <= kOuterTile.rows * kOuterTile.width - 4 ? 4 : kOuterTile.width;
    constexpr int kStep = kWidth * kLanes<Word>,
                  kPerLine = Max(1, kCacheLine / (kLanes<Word> * kBytes));
    const Band band = *this;  // Stores to the sums cannot change a local.
    int64_t column = 0;
    for (; column + kStep <= band.columns; column += kStep) {
      const int64_t ahead = band.Ahead(column, 384);
      const auto weights = [&](int64_t step, int v) {
        const int64_t at = column + v * kLanes<Word>;
        BFC_UNROLL for (int i = 0; i < Kind::kDepth; ++i) {
          if (v % kPerLine == 0) Prefetch(Address(band.w[step * Kind::kDepth + i] + at) + ahead);
        }
        return band.At(step, at);
      };
      OuterTile<Kind, kRows, kWidth>(band.x, weights, band.depth / Kind::kDepth,
                                     band.sums.From(0, column));
    }
    return column;
  }

  // The first tile reads the weights from memory, and leaves them in a strip for the others.
  __attribute__((noinline)) void FirstTile(int64_t column, Strip<Kind>& strip) const {
    const Band band = *this;
    const auto weights = [&](int64_t step, int v) {
      return strip[step][v] = band.At(step, column + v * kLanes<Word>);
    };
    OuterTile<Kind, kOuterTile.rows, kOuterTile.width>(band.x, weights, band.depth / Kind::kDepth,
                                                       band.sums.From(0, column));
  }

  int64_t Share(int rows, Strip<Kind>& strip) const {
    // Narrow strips share a cache line, and each of them fetches its part of the band's rows.
    constexpr int kSharing = Max(1, kCacheLine / (kColumns * kBytes));
    constexpr int kLines = CeilDiv(kColumns * kBytes, kCacheLine);
    const int runs = CeilDiv(depth, kSharing),
              share = CeilDiv(runs * kLines, CeilDiv(rows, kOuterTile.rows));
    int64_t column = 0;
    for (; column + kColumns <= columns; column += kColumns) {
      const int64_t first = column / kColumns % kSharing * runs;
      Upcoming upcoming = {Address(w.data) + (first * w.stride + column) * kBytes +
                               Ahead(column, 2 * kLines * kCacheLine),
                           w.stride * kBytes, runs, kLines};
      upcoming.Fetch(share);
      FirstTile(column, strip);
      StripTiles<Kind>(x, kOuterTile.rows, rows, strip, depth / Kind::kDepth, sums.From(0, column),
                       upcoming, share);
    }
    return column;
  }

  // What is left of a ragged band goes through zero-padded copies, with the same arithmetic.
  void Edge(int rows, int64_t column, Strip<Kind>& strip) const {
    const int64_t steps = CeilDiv(depth, Kind::kDepth);
    for (; column < columns; column += kColumns) {
      const int64_t count = Min(kColumns, columns - column);
      for (int64_t step = 0; step < steps; ++step) {
        Element padded[Kind::kDepth][kColumns] = {};
        for (int64_t i = 0, k = step * Kind::kDepth; i < Kind::kDepth && k < depth; ++i, ++k) {
          __builtin_memcpy(padded[i], w[k] + column, count * kBytes);
        }
        BFC_UNROLL for (int v = 0; v < kOuterTile.width; ++v) {
          strip[step][v] = Kind::AcrossRows(&padded[0][0] + v * kLanes<Word>, kColumns);
        }
      }
      StripTiles<Kind>(x, 0, rows, strip, steps, sums.From(0, column), {}, 0);
    }
  }
};

template <class Kind, class Element>
void AccumulateRowMajor(const Product& p, const Block& block, const void* prepared, Sums sums) {
  using Word = typename Kind::Word;
  // Rare pairs of types, such as narrow weights in a float64 product, do without kernels of their
  // own.
  constexpr bool kTuned = sizeof(Word) == 4 || sizeof(Element) == 8;
  const auto x = PreparedRows<Kind>(block, prepared);
  const auto w = WeightRows<Element>(p, block);
  const int64_t most = BandDepth(p, block.rows, kStripSteps<Kind> * Kind::kDepth);
  alignas(kCacheLine) Strip<Kind> strip;
  for (int64_t k = 0; k < block.depth;) {
    // An integer word that the depth leaves part empty becomes a band of its own.
    const int64_t whole = Min(most, block.depth - k) / Kind::kDepth * Kind::kDepth;
    const Band<Kind, Element> band = {x.From(0, k / Kind::kDepth), w.From(k, 0), RowsOf<Word>(sums),
                                      whole ? whole : block.depth - k, block.columns};
    int64_t done = 0;
    if constexpr (kTuned) {
      if (whole && block.rows > kOuterTile.rows) {
        done = band.Share(block.rows, strip);
      } else if (whole) {
        WithConstant<kOuterTile.rows>(block.rows,
                                      [&](auto rows) { done = band.template Stream<rows>(); });
      }
    }
    band.Edge(block.rows, done, strip);
    k += band.depth;
  }
}

}  // namespace bfc::cpu::BFC_ISA
