// The kinds of arithmetic that the dense product kernels are written over, and the steps that all
// product kernels share. A word is one lane: one float, or kDepth small integers.

#pragma once

#include "cpu/kernels/activations.h"

namespace bfc::cpu::BFC_ISA {

template <class T>
struct FloatKind {
  using Word = T;
  using V = Vector<T>;
  static constexpr int kDepth = 1;
  static constexpr Tile kDot = kDotTile;

  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, T* to) {
    Convert(x, offset, count, to);
  }
  static BFC_INLINE V MultiplyAdd(V w, V x, V sums) { return Madd(w, x, sums); }
  template <class Element>
  static BFC_INLINE V AlongDepth(const Element* p) {
    return Load<T>(p);
  }
  template <class Element>
  static BFC_INLINE V AcrossRows(const Element* p, int64_t) {
    return Load<T>(p);
  }
};

// Unsigned, so that sums may wrap around on the way to a total that fits.
struct IntKind {
  using Word = uint32_t;
  using V = U32;
  static constexpr int kDepth = kIntDepth;
  static constexpr Tile kDot = kIntDotTile;
  using Value = std::conditional_t<kDepth == 2, int16_t, int8_t>;

  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, Word* words) {
    const int8_t* __restrict from = static_cast<const int8_t*>(x.data) + offset;
    char* __restrict to = reinterpret_cast<char*>(words);
    for (int64_t k = 0; k < count; ++k) StoreBits(to + k * sizeof(Value), Value{from[k]});
  }
  static BFC_INLINE V MultiplyAdd(V w, V x, V sums) { return IntMadd(w, x, sums); }
  static BFC_INLINE V AlongDepth(const int8_t* p) { return LoadAlongDepth(p); }
  static BFC_INLINE V AcrossRows(const int8_t* p, int64_t step) { return LoadAcrossRows(p, step); }
};

// tile[r][c] += w(c) * x(r). The shorter side is held in registers while the longer passes by.
template <class Kind, class X, class W, class V, int kRows, int kWidth>
BFC_INLINE void MultiplyTile(X x, W w, V (&tile)[kRows][kWidth]) {
  constexpr bool kHoldX = kRows < kWidth;
  V held[kHoldX ? kRows : kWidth];
  BFC_UNROLL for (int i = 0; i < (kHoldX ? kRows : kWidth); ++i) held[i] = kHoldX ? x(i) : w(i);
  BFC_UNROLL for (int j = 0; j < (kHoldX ? kWidth : kRows); ++j) {
    const V passing = kHoldX ? w(j) : x(j);
    BFC_UNROLL for (int i = 0; i < (kHoldX ? kRows : kWidth); ++i) {
      V& sum = kHoldX ? tile[i][j] : tile[j][i];
      sum = Kind::MultiplyAdd(kHoldX ? passing : held[i], kHoldX ? held[i] : passing, sum);
    }
  }
}

template <class V, int kRows, int kWidth>
BFC_INLINE void Clear(V (&tile)[kRows][kWidth]) {
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) tile[r][c] = V{};
  }
}

// A matrix in memory. `stride` counts elements.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  BFC_INLINE T* operator[](int64_t row) const { return data + row * stride; }
  BFC_INLINE Rows From(int64_t row, int64_t column) const {
    return {data + row * stride + column, stride};
  }
};

template <class Word>
BFC_INLINE Rows<Word> RowsOf(Sums sums) {
  return {static_cast<Word*>(sums.data), sums.stride};
}

// Prepared rows of x are padded with zeros to a multiple of this depth.
constexpr int kDepthStep = 64;

// The 16 spare words put each row in other cache sets than the last.
template <class Kind>
BFC_INLINE int64_t PreparedStride(const Block& block) {
  return RoundUp(block.depth, kDepthStep) / Kind::kDepth + 16;
}

template <class Kind>
BFC_INLINE Rows<const typename Kind::Word> PreparedRows(const Block& block, const void* x) {
  return {static_cast<const typename Kind::Word*>(x), PreparedStride<Kind>(block)};
}

BFC_INLINE int64_t XOffset(const Product& p, const Block& block) {
  return (block.group % p.x_groups * p.rows + block.row) * p.depth + block.k;
}

BFC_INLINE int64_t OutOffset(const Product& p, const Block& block) {
  return (block.group * p.rows + block.row) * p.columns + block.column;
}

// The weights of a dense product from the block's first element on, as they lie in memory.
template <class Element>
BFC_INLINE Rows<const Element> WeightRows(const Product& p, const Block& block) {
  const Element* matrix =
      static_cast<const Element*>(p.w.data) + block.matrix * p.depth * p.columns;
  return p.transpose_w ? Rows<const Element>{matrix, p.depth}.From(block.column, block.k)
                       : Rows<const Element>{matrix, p.columns}.From(block.k, block.column);
}

template <class Element>
BFC_INLINE const Element* WeightsEnd(const Product& p) {
  return static_cast<const Element*>(p.w.data) + p.stack * p.depth * p.columns;
}

// Calls `visit(first, count)` on the fewest tiles of at most kMax rows, as even as they can be,
// with `count` a compile-time constant. A tile of one or two rows would leave the FMA pipes idle.
template <int kMax, class Visit>
BFC_INLINE void ForRowTiles(int first, int end, Visit visit) {
  while (first < end) {
    const int left = end - first;
    const int count = left <= kMax ? left : left <= 2 * kMax ? (left + 1) / 2 : kMax;
    WithConstant<kMax>(count, [&](auto rows) { visit(first, rows); });
    first += count;
  }
}

template <class Kind>
void PrepareRows(const Product& p, const Block& block, void* x) {
  const Rows<typename Kind::Word> rows = {static_cast<typename Kind::Word*>(x),
                                          PreparedStride<Kind>(block)};
  const int64_t offset = XOffset(p, block), words = RoundUp(block.depth, kDepthStep) / Kind::kDepth;
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t k = words - kDepthStep / Kind::kDepth; k < words;
         k += kLanes<typename Kind::Word>) {
      Store(rows[row] + k, typename Kind::V{});
    }
    Kind::Prepare(p.x, offset + row * p.depth, block.depth, rows[row]);
  }
}

template <class Word>
void AddSums(const Block& block, Sums from, Sums to) {
  for (int64_t row = 0; row < block.rows; ++row) {
    const Word* source = RowsOf<Word>(from)[row];
    Word* target = RowsOf<Word>(to)[row];
    for (int64_t i = 0; i < block.columns; i += kLanes<Word>) {
      Store(target + i, Load<Word>(target + i) + Load<Word>(source + i));
    }
  }
}

template <class T>
void FinishFloats(const Product& p, const Block& block, Sums sums) {
  constexpr int kStep = 512;
  alignas(kCacheLine) T bias[kStep];
  for (int64_t column = 0; column < block.columns; column += kStep) {
    const int64_t count = Min(kStep, block.columns - column), offset = OutOffset(p, block) + column;
    LoadBias(p, block.column + column, count, bias);
    for (int64_t row = 0; row < block.rows; ++row) {
      StoreResults(p, RowsOf<T>(sums)[row] + column, bias, count, offset + row * p.columns);
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
