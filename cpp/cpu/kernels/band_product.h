// Products of few rows with dense [K, N] weights. A tile of weights goes from memory to registers,
// and stays there while every row of x and its sums pass by.
//
// A band is the few rows of weights that are multiplied together, in one pass over the sums. They
// are not neighbours: the depth is cut into a few long runs, and a band takes one row from each.
// Each run is then read from start to end, which the hardware prefetches far better than many short
// rows.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// x is laid out as [band][row][step], and the sums as [tile][row][column], so that both are read
// from start to end too. If the runs do not divide the depth, the rest is one last band, padded
// with zeros.
template <class Kind>
struct Bands {
  using Word = typename Kind::Word;
  using V = typename Kind::V;
  static constexpr int kSteps = Kind::kTiles.band.rows, kStreams = kSteps * Kind::kDepth;
  static constexpr int kWidth = Kind::kTiles.band.width, kColumns = kWidth * kLanes<Word>;

  static void Prepare(const Product& p, const Block& block, void* x) {
    using Value = typename Kind::Value;
    constexpr int kChunk = 64;
    const int64_t run = block.depth / kStreams, rest = block.depth % kStreams;
    const int64_t band_size = block.rows * kStreams;
    alignas(kCacheLine) Value values[kStreams][kChunk];
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t offset = XOffset(p, block) + row * p.depth;
      Value* to = static_cast<Value*>(x) + row * kStreams;
      for (int64_t first = 0; first < run; first += kChunk) {
        const int64_t count = Min(kChunk, run - first);
        for (int i = 0; i < kStreams; ++i) {
          Kind::Prepare(p.x, offset + i * run + first, count, values[i]);
        }
        for (int64_t band = 0; band < count; ++band, to += band_size) {
          BFC_UNROLL for (int i = 0; i < kStreams; ++i) to[i] = values[i][band];
        }
      }
      if (rest == 0) continue;
      Kind::Prepare(p.x, offset + kStreams * run, rest, values[0]);
      for (int i = 0; i < kStreams; ++i) to[i] = i < rest ? values[0][i] : 0;
    }
    SplitX<Kind>(static_cast<Word*>(x), CeilDiv(block.depth, kStreams) * block.rows * kSteps,
                 Plane<Kind>(block));
  }

  // Adds `tiles` tiles of one band, and meanwhile prefetches the weights `ahead` elements on.
  template <class Element>
  static __attribute__((noinline)) void Multiply(Rows<const Element> w, int64_t tiles,
                                                 int64_t ahead, const Word* band, int64_t rows,
                                                 int64_t plane, V* sums) {
    constexpr int kBytes = kColumns * sizeof(Element);
    for (const Word* const end = band + rows * kSteps; tiles > 0; --tiles, w.data += kColumns) {
      if (tiles % CeilDiv(kCacheLine, kBytes) == 0) {
        const uintptr_t next = Address(w.data) + ahead * sizeof(Element);
        BFC_UNROLL for (int i = 0; i < kStreams; ++i) {
          BFC_UNROLL for (int line = 0; line < kBytes; line += kCacheLine) {
            PrefetchWeights(next + i * w.stride * sizeof(Element) + line);
          }
        }
      }
      V held[kSteps][kWidth];
      BFC_UNROLL for (int step = 0; step < kSteps; ++step) {
        ReadAcross<Kind, false>(w[step * Kind::kDepth], w.stride, held[step]);
      }
      const Word* x = band;
      do {
        V total[kWidth];
        BFC_UNROLL for (int v = 0; v < kWidth; ++v) total[v] = sums[v];
        BFC_UNROLL for (int step = 0; step < kSteps; ++step) {
          const typename Kind::X value = SplatX<Kind>(x + step, plane);
          BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
            total[v] = Kind::MultiplyAdd(held[step][v], value, total[v]);
          }
        }
        BFC_UNROLL for (int v = 0; v < kWidth; ++v) sums[v] = total[v];
        x += kSteps, sums += kWidth;
      } while (x < end);
    }
  }

  template <class Element>
  static void Accumulate(const Product& p, const Block& block, const void* x, Sums sums) {
    const int64_t lead = CeilDiv(L2Lead() ? L2Lead() : 256, kColumns * sizeof(Element));  // tiles
    constexpr int kCopied = 8;
    const auto weights = WeightRows<Element>(p, block);
    const int64_t run = block.depth / kStreams, tiles = CeilDiv(block.columns, kColumns);
    for (int64_t band = 0; band * kStreams < block.depth; ++band) {
      const auto multiply = [&](Rows<const Element> w, int64_t first, int64_t end, int64_t ahead) {
        Multiply(w, end - first, ahead, static_cast<const Word*>(x) + band * block.rows * kSteps,
                 block.rows, Plane<Kind>(block),
                 static_cast<V*>(sums.data) + first * block.rows * kWidth);
      };
      const bool whole = band < run;
      const int64_t streams = whole ? kStreams : block.depth % kStreams;
      const Rows<const Element> w = {weights[whole ? band : kStreams * run],
                                     (whole ? run : 1) * weights.stride};
      // A tile that passes the last column reads on into the next row, where there is one: lanes
      // never mix, and those sums are not stored.
      const int64_t direct =
          whole ? Min(tiles, (WeightsEnd<Element>(p) - w[kStreams - 1]) / kColumns) : 0;
      // A block that is narrower than the matrix must not prefetch its neighbour's columns. So from
      // the tile `turn` on, it prefetches its own first columns in the next row.
      const int64_t turn = block.columns == p.columns ? direct : Clamp(tiles - lead, 0, direct);
      multiply(w, 0, turn, lead * kColumns);
      if (turn < direct) {
        multiply(w.From(0, turn * kColumns), turn, direct, weights.stride - turn * kColumns);
      }
      for (int64_t first = direct; first < tiles; first += kCopied) {
        Element copy[kStreams][kCopied * kColumns] = {};
        const int64_t count = Min(kCopied * kColumns, block.columns - first * kColumns);
        for (int i = 0; i < streams; ++i) {
          __builtin_memcpy(copy[i], w[i] + first * kColumns, count * sizeof(Element));
        }
        multiply({copy[0], kCopied * kColumns}, first, Min(first + kCopied, tiles), 0);
      }
    }
  }

  // Hands the sums to kFinish as rows, with their columns in order.
  template <auto kFinish>
  static void Finish(const Product& p, const Block& block, Sums sums) {
    if (block.rows == 1 && Kind::kDepth == 1) return kFinish(p, block, sums);
    constexpr int kTiles = 4096 / kColumns;
    const V* from = static_cast<const V*>(sums.data);
    V row[kTiles][kWidth];
    Block part = block;
    part.rows = 1;
    for (int64_t first = 0; first * kColumns < block.columns; first += kTiles) {
      part.column = block.column + first * kColumns;
      part.columns = Min(kTiles * kColumns, block.columns - first * kColumns);
      for (int64_t r = 0; r < block.rows; ++r) {
        for (int64_t tile = 0; tile * kColumns < part.columns; ++tile) {
          const V* source = from + ((first + tile) * block.rows + r) * kWidth;
          BFC_UNROLL for (int v = 0; v < kWidth; v += Kind::kDepth) {
            Kind::PutInOrder(source + v, row[tile] + v);
          }
        }
        part.row = block.row + r;
        kFinish(p, part, {row, 0});
      }
    }
  }
};

}  // namespace bfc::cpu::BFC_ISA
