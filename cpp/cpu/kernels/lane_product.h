// Products of a moderate number of rows with dense [N, K] weights. The lanes of a vector hold
// different rows of x, and each weight is broadcast to all of them. So only x is transposed, and
// the weights are read once, as they lie, at an even pace.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// A vector is divided among kRows rows, and each row's part is called a cell. A cell is one word,
// or in a wide vector a few words along the depth, whose sums are added together at the end. The
// rows of x are taken a tile at a time, and each tile is laid out as [cell along the depth][vector
// of rows].
template <class Kind>
struct Lanes {
  using Word = typename Kind::Word;
  using V = typename Kind::V;
  static constexpr int kCount = kLanes<Word>, kWidth = Kind::kTiles.lane.width;
  static constexpr int kRows = kLaneRows<Kind>, kCell = kCount / kRows;
  static constexpr int kValueBytes = kParts<Kind> * sizeof(typename Kind::Value);  // of prepared x
  static constexpr int kTileVectors = Kind::kTiles.lane.rows;
  static constexpr int kRun = kDepthRun<Kind>;
  // A tile of one vector loads a weight for every multiplication, and so waits on its loads. With
  // floats, a last vector instead joins the tile before, which takes half of the columns at a time
  // so that its sums still fit in the registers.
  static constexpr int kMaxVectors = kTileVectors + (Kind::kDepth == 1);

  static BFC_INLINE int64_t Words(const Block& block) {
    return RoundUp(CeilDiv(block.depth, Kind::kDepth), kCount);
  }

  // Calls `visit(row, vectors)` for each tile.
  template <class Visit>
  static BFC_INLINE void ForTiles(const Block& block, Visit visit) {
    for (int64_t row = 0, vectors; row < block.rows; row += vectors * kRows) {
      const int64_t left = CeilDiv(block.rows - row, kRows);
      visit(row, vectors = left <= kMaxVectors ? left : kTileVectors);
    }
  }

  // Transposes x, with zeros for the rows and the depth beyond its own.
  static void Prepare(const Product& p, const Block& block, void* x) {
    constexpr int kWords = 8 * kCount, kDepth = kWords * Kind::kDepth;
    ForTiles(block, [&](int64_t tile, int64_t vectors) {
      for (int64_t row = tile; row < tile + vectors * kRows; row += kRows) {
        const int64_t rows = Min(kRows, block.rows - row);
        const int64_t offset = XOffset(p, block) + row * p.depth;
        Word* to = static_cast<Word*>(x) + tile * Words(block) + (row - tile) * kCell;
        for (int64_t k = 0; k < block.depth; k += kDepth) {
          const int64_t depth = Min(kDepth, block.depth - k);
          alignas(kCacheLine) Word part[kRows][kWords];
          if (rows < kRows || depth < kDepth) __builtin_memset(part, 0, sizeof part);
          for (int r = 0; r < rows; ++r) {
            Kind::Prepare(p.x, offset + r * p.depth + k, depth, part[r]);
          }
          for (int word = 0; word * Kind::kDepth < depth; word += kCount) {
            V square[kRows];
            BFC_UNROLL for (int i = 0; i < kRows; ++i) square[i] = Load<Word>(part[i] + word);
            Transpose(square);
            BFC_UNROLL for (int i = 0; i < kRows; ++i, to += vectors * kCount) {
              Store(to, square[i]);
            }
          }
        }
      }
    });
    SplitX<Kind>(static_cast<Word*>(x), RoundUp(block.rows, kRows) * Words(block),
                 Plane<Kind>(block));
  }

  template <class T>
  static BFC_INLINE V SplatCell(const T* p) {
    if constexpr (kCell == 1) {
      return Splat(LoadBits<Word>(p));
    } else {
      return V(SplatQuarter(p));
    }
  }

  // Leaves the sum of each cell in its first lane.
  template <int kHalf = kCell / 2>
  static BFC_INLINE V SumCells(V v) {
    if constexpr (kHalf > 0) return SumCells<kHalf / 2>(v + Shuffle<Runs<kHalf, 1>>(v, v));
    return v;
  }

  // Adds one tile of rows times some columns to `totals`. The depth is one or more whole vectors.
  template <int kVectors, int kColumns, class Element>
  static __attribute__((noinline)) void Multiply(const Word* x, int64_t plane,
                                                 const Element* const* columns, int64_t depth,
                                                 V (*totals)[kMaxVectors]) {
    const Element* w[kColumns];
    BFC_UNROLL for (int c = 0; c < kColumns; ++c) w[c] = columns[c];
    V tile[kVectors][kColumns];
    Fill(tile, [&](int v, int c) { return totals[c][v]; });
    const auto multiply = [&](auto weights) __attribute__((always_inline)) {
      BFC_UNROLL for (int i = 0; i < kCount; i += kCell, x += kVectors * kCount) {
        MultiplyTile<Kind>([&](int v) { return InRegister(LoadX<Kind>(x + v * kCount, plane)); },
                           [&](int c) { return weights(c, i); }, tile);
      }
    };
    if constexpr (std::is_same_v<typename Kind::Value, Element>) {
      for (int64_t k = 0; k < depth; k += kRun) {
        PrefetchStreams(w, k, kRun);
        multiply(
            [&](int c, int i) { return Kind::AsWeights(SplatCell(w[c] + k + i * Kind::kDepth)); });
      }
    } else {
      // Weights are widened into `words`, a vector ahead of their use, and broadcast from there.
      alignas(kCacheLine) Word words[2][kColumns][kCount];
      const auto widen = [&](int64_t k) __attribute__((always_inline)) {
        BFC_UNROLL for (int c = 0; c < kColumns; ++c) {
          Store(words[k / kRun & 1][c], Kind::AlongDepth(w[c] + k));
        }
      };
      widen(0);
      for (int64_t k = 0; k < depth; k += kRun) {
        PrefetchStreams(w, k, kRun);
        if (k + kRun < depth) widen(k + kRun);
        multiply([&](int c, int i) { return SplatCell(words[k / kRun & 1][c] + i); });
      }
    }
    BFC_UNROLL for (int c = 0; c < kColumns; ++c) {
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) totals[c][v] = tile[v][c];
    }
  }

  // As in AccumulateDots, a tile takes one column from each of several runs.
  template <class Element>
  static void Accumulate(const Product& p, const Block& block, const void* x, Sums sums) {
    const auto weights = WeightRows<Element>(p, block);
    const int64_t columns = block.columns, run = CeilDiv(columns, kWidth);
    const int64_t rest = block.depth % kRun, whole = block.depth - rest;
    RowEnd<Kind> padded[kWidth];
    const typename Kind::Value* ends[kWidth];
    for (int c = 0; c < kWidth; ++c) ends[c] = padded[c].values;
    for (int64_t first = 0; first < run; ++first) {
      const Element* w[kWidth];
      for (int c = 0; c < kWidth; ++c) w[c] = weights[Min(c * run + first, columns - 1)];
      ForTiles(block, [&](int64_t row, int64_t vectors) {
        V totals[kWidth][kMaxVectors];
        Clear(totals);
        const auto multiply = [&](auto* from, int64_t k, int64_t depth) {
          const Word* part =
              static_cast<const Word*>(x) + row * Words(block) + k / Kind::kDepth * vectors * kRows;
          WithConstant<kMaxVectors>(vectors, [&](auto count) {
            constexpr int kColumns = decltype(count)::value > kTileVectors ? kWidth / 2 : kWidth;
            for (int c = 0; c < kWidth; c += kColumns) {
              Multiply<count, kColumns>(part, Plane<Kind>(block), from + c, depth, totals + c);
            }
          });
        };
        if (whole) multiply(w, 0, whole);
        // The ends of the rows are copied only now, when the loop above has brought them into
        // cache.
        for (int c = 0; rest && row == 0 && c < kWidth; ++c) {
          padded[c].Read(w[c] + whole, rest, WeightsEnd<Element>(p));
        }
        if (rest) multiply(ends, whole, kRun);
        for (int v = 0; kCell > 1 && v < vectors; ++v) {
          BFC_UNROLL for (int c = 0; c < kWidth; ++c) totals[c][v] = SumCells(totals[c][v]);
        }
        // Columns beyond the last repeat it, into the padding of the sums.
        for (int64_t r = 0, rows = Min(vectors * kRows, block.rows - row); r < rows; ++r) {
          Word* to = RowsOf<Word>(sums)[row + r] + first;
          BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
            to[c * run] += LoadBits<Word>(reinterpret_cast<const Word*>(totals[c]) + r * kCell);
          }
        }
      });
    }
  }
};

}  // namespace bfc::cpu::BFC_ISA
