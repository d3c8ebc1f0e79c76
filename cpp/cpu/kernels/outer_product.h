// Products whose vectors run along the columns: each step broadcasts one word of x and multiplies
// it by a row of weights. This does every format when there are many rows.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// Weights are first packed into strips. A strip is as many columns as one register tile has,
// widened to the type of the sums, with its steps laid end to end. A few strips, of kPackedSteps
// steps in all, stay in L1, or in a large L2, while every row of x is multiplied by them.
template <class Kind>
constexpr int kStripWidth = Kind::kTiles.outer.width;
template <class Kind>
constexpr int kStripColumns = kStripWidth<Kind> * kLanes<typename Kind::Word>;
template <class Kind>
using Step = typename Kind::V[kStripWidth<Kind>];
template <class Kind>
constexpr int kPackedSteps = Min(256, (kLargeL2 ? 64 << 10 : 16 << 10) / sizeof(Step<Kind>));

// sums += x . strip, for the first `columns` or more. A very wide tile is halved to fit them.
template <class Kind, int kRows, int kWidth = kStripWidth<Kind>, class Word = typename Kind::Word>
BFC_INLINE void OuterTile(Rows<const Word> x, int64_t plane, const Step<Kind>* strip, int64_t steps,
                          int64_t columns, Rows<Word> sums) {
  if constexpr (kStripWidth<Kind> > 4 && kWidth > 2) {
    if (columns <= kWidth / 2 * kLanes<Word>) {
      return OuterTile<Kind, kRows, kWidth / 2>(x, plane, strip, steps, columns, sums);
    }
  }
  typename Kind::V tile[kRows][kWidth];
  Clear(tile);
  _Pragma("GCC unroll 4") for (int64_t step = 0; step < steps; ++step) {
    MultiplyTile<Kind>([&](int r) { return SplatX<Kind>(x[r] + step, plane); },
                       [&](int v) { return strip[step][v]; }, tile);
  }
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      Word* to = sums[r] + v * kLanes<Word>;
      Store(to, Load<Word>(to) + tile[r][v]);
    }
  }
}

// The weights that the next strips will read: `runs` runs of `bytes`, `stride` bytes apart. They
// are fetched a few at a time between tiles, so that memory works while we multiply.
struct Upcoming {
  uintptr_t address = 0;
  int64_t stride = 0, runs = 0, bytes = 0;
  int64_t offset = 0;

  static constexpr int kPiece = 4 * kCacheLine;

  BFC_INLINE int64_t Pieces() const { return runs * CeilDiv(bytes, kPiece); }
  BFC_INLINE void Fetch(int pieces) {
    Upcoming at = *this;
    for (; pieces > 0 && at.runs > 0; --pieces) {
      const uintptr_t last = at.address + bytes - 1, first = at.address + at.offset;
      BFC_UNROLL for (int i = 0; i < kPiece; i += kCacheLine) {
        if (i < bytes) Prefetch<kLargeL2>(first + i);
      }
      if ((at.offset += kPiece) >= bytes) {
        Prefetch<kLargeL2>(last);  // A run that starts within a line ends in one more.
        at.offset = 0, --at.runs, at.address += stride;
      }
    }
    *this = at;
  }
};

// Part of a block's weights, counted from the block's start.
struct Region {
  int64_t k, depth, column, columns;
};

// Multiplies a tile of rows by each strip, and fetches `share` upcoming pieces before each.
template <class Kind, int kRows, class Word = typename Kind::Word>
__attribute__((noinline)) void StripTiles(Rows<const Word> x, int64_t plane,
                                          const Step<Kind>* strip, int64_t columns, int64_t steps,
                                          Rows<Word> sums, Upcoming& upcoming, int share) {
  for (; columns > 0;
       columns -= kStripColumns<Kind>, strip += steps, sums.data += kStripColumns<Kind>) {
    upcoming.Fetch(share);
    OuterTile<Kind, kRows>(x, plane, strip, steps, columns, sums);
  }
}

// The product for weights of any format. `weights.Pack(region, strips)` fills strips of at most
// `steps` steps, and `weights.Lines(region)` says what memory that will read, so it can be
// prefetched.
template <class Kind, class Weights>
void PackedProduct(const Block& block, const void* prepared, const Weights& weights, int steps,
                   Sums sums) {
  const int64_t most_depth = steps * Kind::kDepth,
                most_columns = kPackedSteps<Kind> / steps * kStripColumns<Kind>;
  const auto x = PreparedRows<Kind>(block, prepared);
  const auto region = [&](int64_t k, int64_t column) {
    return Region{k, Min(most_depth, block.depth - k), column,
                  Min(most_columns, block.columns - column)};
  };
  alignas(kCacheLine) Step<Kind> packed[kPackedSteps<Kind>];
  for (Region now = region(0, 0), next; now.depth > 0; now = next) {
    const int64_t end = now.column + now.columns;
    next = end < block.columns ? region(now.k, end) : region(now.k + now.depth, 0);
    weights.Pack(now, packed);
    Upcoming upcoming = next.depth > 0 ? weights.Lines(next) : Upcoming{};
    const int64_t strips = CeilDiv(now.columns, kStripColumns<Kind>);
    const int share =
        CeilDiv(upcoming.Pieces(), strips * CeilDiv(block.rows, Kind::kTiles.outer.rows));
    ForRowTiles<Kind::kTiles.outer.rows>(0, block.rows, [&](int row, auto rows) {
      StripTiles<Kind, rows>(x.From(row, now.k / Kind::kDepth), Plane<Kind>(block), packed,
                             now.columns, CeilDiv(now.depth, Kind::kDepth),
                             RowsOf<typename Kind::Word>(sums).From(row, now.column), upcoming,
                             share);
    });
  }
}

// The lines of `runs` runs of `count` elements, from row `row` and column `column` on.
template <class Element>
BFC_INLINE Upcoming LinesOf(Rows<const Element> w, int64_t row, int64_t runs, int64_t column,
                            int64_t count) {
  constexpr int64_t kBytes = sizeof(Element);
  return {Address(w[row] + column), w.stride * kBytes, runs, count * kBytes};
}

// Fills `steps` of a strip, rounded up to a vector, from `weights(column, step)`, which gives a
// vector along the depth.
template <class Kind, class Weights>
BFC_INLINE void PackTransposed(Weights weights, int64_t first, int64_t steps, Step<Kind>* strip) {
  constexpr int kCount = kLanes<typename Kind::Word>;
  for (int v = 0; v < kStripWidth<Kind>; ++v) {
    for (int64_t step = first; step < steps; step += kCount) {
      typename Kind::V square[kCount];
      BFC_UNROLL for (int i = 0; i < kCount; ++i) square[i] = weights(v * kCount + i, step);
      Transpose(square);
      BFC_UNROLL for (int i = 0; i < kCount; ++i) strip[step + i][v] = square[i];
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
