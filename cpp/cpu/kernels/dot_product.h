// Products of few rows with dense [N, K] weights. Vectors run along the depth, so the weights go
// from memory to registers as they lie, and each result's lanes are added up once at the end.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

// With more rows than this, transposing the weights for an outer product pays.
constexpr int kMaxDotRows = 32;
// Columns that reuse one part of x while it is in L1: whole tiles, and whole vectors of results.
constexpr int kDotColumns = kVectorBytes <= 32 ? 24 : 48;
constexpr int kDotXBytes = 16 << 10;

template <class Kind, class Element, class Word = typename Kind::Word>
struct DotPass {
  using V = typename Kind::V;
  using Partial = V[kDotColumns];  // one row's sums, each still spread over a vector's lanes
  static constexpr int kRun = kLanes<Word> * Kind::kDepth;  // elements in a vector

  const Element* end;  // of all the weights
  int64_t stride;
  int64_t depth;
  bool first;  // the sums start from zero

  // The last vector of a row, with `count` elements. x is zero beyond them.
  BFC_INLINE V Tail(const Element* p, int64_t count) const {
    V w;
    if (end - p >= kRun) {
      w = Kind::AlongDepth(p);
    } else {
      Element padded[kRun] = {};
      __builtin_memcpy(padded, p, (count & (kRun - 1)) * sizeof(Element));
      w = Kind::AlongDepth(padded);
    }
    // Zero times the next row's infinity would be NaN.
    if constexpr (Kind::kDepth == 1) w = KeepFirst<Word>(w, count);
    return w;
  }

  // Columns beyond `columns` repeat the last. Meanwhile, rows of weights from `ahead` on are
  // prefetched, `pace` bytes for every two vectors.
  template <int kRows, int kWidth>
  __attribute__((noinline)) void Tile(Rows<const Word> x, const Element* weights, int64_t columns,
                                      Partial* sums, int64_t column, uintptr_t ahead,
                                      int64_t pace) const {
    const Element* w[kWidth];
    V tile[kRows][kWidth];
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
      w[c] = weights + Min(c, columns - 1) * stride;
      BFC_UNROLL for (int r = 0; r < kRows; ++r) tile[r][c] = first ? V{} : sums[r][column + c];
    }
    const auto step = [&](int64_t k, auto load) __attribute__((always_inline)) {
      V values[kWidth];
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) values[c] = load(w[c] + k * Kind::kDepth);
      BFC_UNROLL for (int r = 0; r < kRows; ++r) {
        const V value = InRegister(Load<Word>(x[r] + k));
        BFC_UNROLL for (int c = 0; c < kWidth; ++c) tile[r][c] =
            Kind::MultiplyAdd(values[c], value, tile[r][c]);
      }
    };
    const auto whole = [](const Element* p) { return InRegister(Kind::AlongDepth(p)); };
    const int64_t words = depth / Kind::kDepth, row_bytes = stride * sizeof(Element);
    int64_t k = 0;
    for (; k + 2 * kLanes<Word> <= words; k += 2 * kLanes<Word>, ahead += pace) {
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
        BFC_UNROLL for (unsigned i = 0; i < 2 * kRun * sizeof(Element); i += kCacheLine)
            Prefetch(ahead + c * row_bytes + i);
      }
      step(k, whole);
      step(k + kLanes<Word>, whole);
    }
    for (; k * Kind::kDepth < depth; k += kLanes<Word>) {
      step(k, [&](const Element* p) { return Tail(p, Min(kRun, depth - k * Kind::kDepth)); });
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) sums[r][column + c] = tile[r][c];
    }
  }
};

// kRows is the most that a tile has, which sets how many columns fit beside them.
template <class Kind, class Element, int kRows, int kWidth>
void DotProduct(const Product& p, const Block& block, const void* prepared, Sums sums) {
  using Word = typename Kind::Word;
  using Pass = DotPass<Kind, Element>;
  constexpr int64_t kBytes = sizeof(Element), kPair = 2 * Pass::kRun;
  const auto x = PreparedRows<Kind>(block, prepared);
  const auto w = WeightRows<Element>(p, block);
  const Element* end = static_cast<const Element*>(p.w.data) + p.stack * p.depth * p.columns;
  const int64_t passes =
      CeilDiv(block.depth * block.rows * sizeof(Word) / Kind::kDepth + 1, kDotXBytes + 1);
  const int64_t most = RoundUp(CeilDiv(block.depth, passes), kPair);
  // The row tiles of a column tile share out the prefetching of the next.
  const int64_t pace = CeilDiv(kPair * kBytes, CeilDiv(block.rows, kRows));
  alignas(kCacheLine) typename Pass::Partial partial[kMaxDotRows];

  for (int64_t first = 0; first < block.columns; first += kDotColumns) {
    const int64_t columns = Min(kDotColumns, block.columns - first);
    for (int64_t k = 0; k < block.depth; k += most) {
      const Pass pass = {end, w.stride, Min(most, block.depth - k), k == 0};
      const int64_t next_pass =
          k + most < block.depth ? first * w.stride + k + most : (first + kDotColumns) * w.stride;
      for (int64_t c = 0; c < columns; c += kWidth) {
        const int64_t next = c + kWidth < columns ? (first + c + kWidth) * w.stride + k : next_pass;
        uintptr_t ahead = Address(w.data) + next * kBytes;
        ForRowTiles<kRows>(0, block.rows, [&](int row, auto rows) {
          pass.template Tile<rows, kWidth>(x.From(row, k / Kind::kDepth), w[first + c] + k,
                                           columns - c, partial + row, c, ahead, pace);
          ahead += pass.depth / kPair * pace;
        });
      }
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int64_t c = 0; c < columns; c += kLanes<Word>) {
        typename Kind::V lanes[kLanes<Word>];
        BFC_UNROLL for (int i = 0; i < kLanes<Word>; ++i) lanes[i] =
            partial[row][Min(c + i, columns - 1)];
        Word* to = RowsOf<Word>(sums)[row] + first + c;
        Store(to, Load<Word>(to) + SumEach(lanes));
      }
    }
  }
}

template <class Kind, class Element>
void AccumulateDots(const Product& p, const Block& block, const void* x, Sums sums) {
  if (block.rows <= 2) return DotProduct<Kind, Element, 2, 4>(p, block, x, sums);
  DotProduct<Kind, Element, Kind::kDot.rows, Kind::kDot.width>(p, block, x, sums);
}

}  // namespace bfc::cpu::BFC_ISA
