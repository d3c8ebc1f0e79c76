// Products with dense [K, N] weights, which are read once, a band of rows at a time.

#pragma once

#include "cpu/kernels/outer_product.h"

namespace bfc::cpu::BFC_ISA {

// For PackedProduct. A strip that passes the last column reads on into the next row, where there
// is one: lanes never mix, and those sums are not stored.
template <class Kind, class Element>
struct RowMajorWeights {
  static constexpr int kColumns = kStripColumns<Kind>, kCount = kLanes<typename Kind::Word>;

  Rows<const Element> w;
  const Element* end;  // of all the weights

  void Pack(Region region, Step<Kind>* packed) const {
    const int64_t steps = CeilDiv(region.depth, Kind::kDepth),
                  strips = CeilDiv(region.columns, kColumns);
    const Rows<const Element> from = w.From(region.k, region.column);
    const int64_t reach = (Kind::kDepth - 1) * from.stride + strips * kColumns;
    int64_t whole = region.depth / Kind::kDepth;
    while (whole > 0 && end - from[(whole - 1) * Kind::kDepth] < reach) --whole;
    // A cache line at a time: the rows may all fall in one set of L1, and evict each other.
    constexpr int kTogether = Max(1, kCacheLine / (kColumns * sizeof(Element)));
    const auto copy = [&](int64_t first, auto count) __attribute__((always_inline)) {
      constexpr int kVectors = decltype(count)::value * kOuterTile.width;
      const Element* row = from.data + first * kColumns;
      Step<Kind>* to = packed + first * steps;
      _Pragma("GCC unroll 4") for (int64_t step = 0; step < whole;
                                   ++step, row += Kind::kDepth * from.stride) {
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          to[v / kOuterTile.width * steps + step][v % kOuterTile.width] =
              Kind::AcrossRows(row + v * kCount, from.stride);
        }
      }
    };
    int64_t first = 0;
    for (; first + kTogether <= strips; first += kTogether)
      copy(first, std::integral_constant<int, kTogether>{});
    for (; first < strips; ++first) copy(first, std::integral_constant<int, 1>{});
    for (int64_t step = whole; step < steps; ++step) {
      for (int64_t s = 0; s < strips; ++s) {
        Element padded[Kind::kDepth * kColumns] = {};
        for (int64_t i = 0, k = step * Kind::kDepth; i < Kind::kDepth && k < region.depth;
             ++i, ++k) {
          __builtin_memcpy(padded + i * kColumns, from[k] + s * kColumns,
                           Min(kColumns, region.columns - s * kColumns) * sizeof(Element));
        }
        BFC_UNROLL for (int v = 0; v < kOuterTile.width; ++v) {
          packed[s * steps + step][v] = Kind::AcrossRows(padded + v * kCount, kColumns);
        }
      }
    }
  }

  Upcoming Lines(Region r) const { return LinesOf(w, r.k, r.depth, r.column, r.columns); }
};

template <class Kind, class Element>
void AccumulateRowMajor(const Product& p, const Block& block, const void* x, Sums sums) {
  // A shallow band reads long runs of each row, which memory likes. But each band costs a pass
  // over the sums, which more rows of x make dearer.
  const int steps = p.columns <= 64 ? kPackedSteps
                                    : Min(block.rows <= 32   ? 32
                                          : block.rows <= 64 ? 64
                                                             : 128,
                                          kPackedSteps);
  PackedProduct<Kind>(
      block, x,
      RowMajorWeights<Kind, Element>{WeightRows<Element>(p, block), WeightsEnd<Element>(p)}, steps,
      sums);
}

// Memory is fastest with about this many streams.
constexpr int kStreams = 8;

// When one tile holds all the rows of x, the weights go straight to registers. The depth is cut
// into kStreams runs, and a band takes one row from each. That makes each stream long, which the
// hardware prefetches far better than neighbouring short rows.
template <class Kind, class Element, int kRows>
void AccumulateStreams(const Product& p, const Block& block, const void* prepared, Sums sums) {
  using Word = typename Kind::Word;
  constexpr int kSteps = kStreams / Kind::kDepth, kValueBytes = sizeof(Word) / Kind::kDepth;
  constexpr int kWidth = kRows * 4 <= kOuterTile.rows * kOuterTile.width - 4 ? 4 : kOuterTile.width,
                kColumns = kWidth * kLanes<Word>;
  const auto x = PreparedRows<Kind>(block, prepared);
  const auto weights = WeightRows<Element>(p, block);
  const auto totals = RowsOf<Word>(sums);
  const int64_t run = CeilDiv(block.depth, kStreams), columns = block.columns;

  for (int64_t first = 0; first < run; ++first) {
    // x is zero beyond the depth.
    Word values[kRows][kSteps];
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int i = 0; i < kStreams; ++i) {
        __builtin_memcpy(reinterpret_cast<char*>(values[r]) + i * kValueBytes,
                         reinterpret_cast<const char*>(x[r]) + (i * run + first) * kValueBytes,
                         kValueBytes);
      }
    }
    const auto multiply = [&](Rows<const Element> band, int64_t column,
                              int64_t stop) __attribute__((always_inline)) {
      for (; column < stop; column += kColumns, band.data += kColumns) {
        const auto at = [&](int64_t step, int v) {
          return Kind::AcrossRows(band[step * Kind::kDepth] + v * kLanes<Word>, band.stride);
        };
        OuterTile<Kind, kRows, kWidth>(Rows<const Word>{values[0], kSteps}, at, kSteps,
                                       totals.From(0, column));
      }
    };
    // A tile may read on into the next row, as above. Where it cannot, it reads a padded copy.
    const int64_t last = (kStreams - 1) * run + first;
    const int64_t direct = last < block.depth
                               ? Min(RoundUp(columns, kColumns),
                                     (WeightsEnd<Element>(p) - weights[last]) / kColumns * kColumns)
                               : 0;
    constexpr int kCopied = 8 * kColumns;
    Element copy[kStreams][kCopied];
    for (int64_t column = 0, stop; column < columns; column = stop) {
      Rows<const Element> band = {weights[first], run * weights.stride};
      stop = direct;
      if (column >= direct) {
        stop = Min(column + kCopied, columns);
        __builtin_memset(copy, 0, sizeof copy);
        for (int64_t i = 0, k = first; k < block.depth; ++i, k += run) {
          __builtin_memcpy(copy[i], weights[k] + column, (stop - column) * sizeof(Element));
        }
        band = {copy[0], kCopied};
      }
      multiply(band, column, stop);
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
