// Products of a few vectors' worth of rows with dense [N, K] weights. Here the lanes run along the
// rows of x, and each weight is broadcast. So the weights are read once, as they lie, at an even
// pace, and are never transposed.

#pragma once

#include "cpu/kernels/dot_product.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kMaxRowVectors = 4;
template <class Kind>
constexpr int kMaxLaneRows = kMaxRowVectors * kLanes<typename Kind::Word>;

// Rows of weights in a tile. Each takes a general register too.
constexpr int LaneWidth(int vectors) {
  return Min(8, kOuterTile.rows * kOuterTile.width / vectors);
}
// A multiple of every LaneWidth, and of a vector.
constexpr int kLaneColumnStep = 48;

// Transposes x to [words][kVectors] vectors, with zeros for the rows and the depth beyond its own.
template <class Kind, int kVectors>
void PrepareLanes(const Product& p, const Block& block, void* x) {
  using Word = typename Kind::Word;
  constexpr int kCount = kLanes<Word>, kWords = 8 * kCount, kDepth = kWords * Kind::kDepth;
  auto* to = static_cast<typename Kind::V*>(x);
  for (int v = 0; v < kVectors; ++v) {
    const int64_t rows = Min(kCount, block.rows - v * kCount),
                  offset = XOffset(p, block) + v * kCount * p.depth;
    for (int64_t k = 0; k < block.depth; k += kDepth) {
      const int64_t depth = Min(kDepth, block.depth - k);
      alignas(kCacheLine) Word part[kCount][kWords];
      if (rows < kCount || depth < kDepth) __builtin_memset(part, 0, sizeof part);
      for (int r = 0; r < rows; ++r) Kind::Prepare(p.x, offset + r * p.depth + k, depth, part[r]);
      for (int word = 0; word * Kind::kDepth < depth; word += kCount) {
        typename Kind::V square[kCount];
        BFC_UNROLL for (int i = 0; i < kCount; ++i) square[i] = Load<Word>(part[i] + word);
        Transpose(square);
        BFC_UNROLL for (int i = 0; i < kCount; ++i)
            to[(k / Kind::kDepth + word + i) * kVectors + v] = square[i];
      }
    }
  }
}

// As in AccumulateDots, a tile takes one column from each of several runs.
template <class Kind, class Element, int kVectors>
void AccumulateLanes(const Product& p, const Block& block, const void* prepared, Sums sums) {
  using Word = typename Kind::Word;
  using V = typename Kind::V;
  using Reader = RowReader<Kind, Element>;
  constexpr int kWidth = LaneWidth(kVectors), kCount = kLanes<Word>, kRun = Reader::kRun;
  const auto weights = WeightRows<Element>(p, block);
  const Reader reader = {WeightsEnd<Element>(p)};
  const int64_t columns = block.columns, run = CeilDiv(columns, kWidth), depth = block.depth;
  const int64_t whole = depth / kRun * kRun;

  for (int64_t first = 0; first < run; ++first) {
    const Element* w[kWidth];
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) w[c] = weights[Min(c * run + first, columns - 1)];
    // Weights are widened into `words`, a vector ahead of their use, and broadcast from there.
    alignas(kCacheLine) Word words[2][kWidth][kCount], ends[kWidth][kCount];
    for (int c = 0; whole < depth && c < kWidth; ++c) {
      Store(ends[c],
            reader.Tail(weights[Min(c * run + first, columns - 1)] + whole, depth - whole));
    }
    const V* x = static_cast<const V*>(prepared);
    V tile[kVectors][kWidth];
    Clear(tile);
    const auto multiply = [&](auto row) __attribute__((always_inline)) {
      BFC_UNROLL for (int i = 0; i < kCount; ++i, x += kVectors) {
        MultiplyTile<Kind>([&](int v) { return InRegister(x[v]); },
                           [&](int c) { return Splat(LoadBits<Word>(row(c) + i)); }, tile);
      }
    };
    if constexpr (std::is_same_v<Word, Element>) {
      for (int64_t k = 0; k < whole; k += kRun) multiply([&](int c) { return w[c] + k; });
    } else {
      const auto widen = [&](int64_t k) __attribute__((always_inline)) {
        BFC_UNROLL for (int c = 0; c < kWidth; ++c)
            Store(words[k / kRun & 1][c], Kind::AlongDepth(w[c] + k));
      };
      if (whole) widen(0);
      for (int64_t k = 0; k < whole; k += kRun) {
        if (k + kRun < whole) widen(k + kRun);
        multiply([&](int c) { return words[k / kRun & 1][c]; });
      }
    }
    if (whole < depth) multiply([&](int c) { return ends[c]; });

    alignas(kCacheLine) Word totals[kWidth][kVectors * kCount];
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) Store(totals[c] + v * kCount, tile[v][c]);
    }
    for (int c = 0; c < kWidth && c * run + first < columns; ++c) {
      const Rows<Word> to = RowsOf<Word>(sums).From(0, c * run + first);
      for (int64_t row = 0; row < block.rows; ++row) *to[row] += totals[c][row];
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
