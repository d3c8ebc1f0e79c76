// The kinds of arithmetic that the dense product kernels are written over, and the steps that all
// product kernels share. A word is what one lane of a vector holds: one float, or four int8 values
// that are neighbours along the depth. A step is one word's worth of the depth.

#pragma once

#include "cpu/kernels/activations.h"

namespace bfc::cpu::BFC_ISA {

// A kind says how to load and multiply words. `kDepth` is the number of values in one.
//
// `AlongDepth` loads a vector from [N, K] weights, whose words lie ready in memory. `AcrossRows`
// builds kDepth vectors from kDepth rows of [K, N] weights. For int8 that is quicker if the columns
// may come out shuffled, and `PutInOrder` then undoes the shuffle once, on the sums.

template <class T>
struct FloatKind {
  using Value = T;
  using Word = T;
  using V = Vector<T>;
  using X = V;
  static constexpr int kDepth = 1;
  static constexpr Tiles kTiles = kFloatTiles;

  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, T* to) {
    Convert(x, offset, count, to);
  }
  static BFC_INLINE V MultiplyAdd(V w, X x, V sums) { return Madd(w, x, sums); }
  template <class Element>
  static BFC_INLINE V AlongDepth(const Element* p) {
    return Load<T>(p);
  }
  static BFC_INLINE V AsWeights(V words) { return words; }
  template <bool kInOrder, class Element>
  static BFC_INLINE void AcrossRows(const Element* p, int64_t, V* to) {
    *to = Load<T>(p);
  }
  static BFC_INLINE void PutInOrder(const V* from, V* to) { *to = *from; }
};

// The sums are unsigned, so that they may wrap around on the way to a total that fits. How dense
// weights are loaded depends on their type, and int8_product.cc adds that.
struct IntKind {
  using Value = int8_t;
  using Word = uint32_t;
  using V = U32;
  using X = IntX;
  static constexpr int kDepth = 4;
  static constexpr Tiles kTiles = kIntTiles;

  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, void* to) {
    __builtin_memcpy(to, static_cast<const int8_t*>(x.data) + offset, count);
  }
  static BFC_INLINE X ToX(V words) { return ToIntX(words); }
  static BFC_INLINE V MultiplyAdd(V w, X x, V sums) { return IntMadd(w, x, sums); }
  static BFC_INLINE void PutInOrder(const V* from, V* to) {
    BFC_UNROLL for (int i = 0; i < kLanes<Word>; ++i) {
      __builtin_memcpy(reinterpret_cast<Word*>(to) + 4 * i,
                       reinterpret_cast<const Word*>(from + i % 4) + i / 4 * 4, 4 * sizeof(Word));
    }
  }
};

// Loads one step of [K, N] weights, kWidth vectors wide.
template <class Kind, bool kInOrder = true, class Element, int kWidth>
BFC_INLINE void ReadAcross(const Element* p, int64_t stride, typename Kind::V (&to)[kWidth]) {
  static_assert(kWidth % Kind::kDepth == 0);
  BFC_UNROLL for (int v = 0; v < kWidth; v += Kind::kDepth) {
    Kind::template AcrossRows<kInOrder>(p + v * kLanes<typename Kind::Word>, stride, to + v);
  }
}

// On some targets IntMadd adds an excess that depends on x alone. Multiplying `count` values of x
// by zero weights reveals it, so that it can be taken off the sums.
BFC_INLINE uint32_t Excess(const int8_t* x, int64_t count) {
  U32 sums = {};
  ForVectors<int8_t>(count, [&](int64_t k, auto lanes) {
    sums = IntMadd(IntWeights(U32{}), ToIntX(U32(lanes.template Get<int8_t>(x + k))), sums);
  });
  return SumLanes(sums);
}

// Targets with no int8 dot product keep x as two vectors, such as its signs and its sizes. The two
// parts are laid out alike, the second `plane` words after the first.
template <class Kind>
constexpr int kParts = sizeof(typename Kind::X) / sizeof(typename Kind::V);

template <class Kind, class Word>
BFC_INLINE typename Kind::X LoadX(const Word* p, int64_t plane) {
  if constexpr (kParts<Kind> == 2) {
    return {Load<Word>(p), Load<Word>(p + plane)};
  } else {
    return Load<Word>(p);
  }
}

template <class Kind, class Word>
BFC_INLINE typename Kind::X SplatX(const Word* p, int64_t plane) {
  if constexpr (kParts<Kind> == 2) {
    return {Splat(LoadBits<Word>(p)), Splat(LoadBits<Word>(p + plane))};
  } else {
    return Splat(LoadBits<Word>(p));
  }
}

// Turns `count` words of x into their parts, in place.
template <class Kind, class Word>
BFC_INLINE void SplitX(Word* p, int64_t count, int64_t plane) {
  if constexpr (kParts<Kind> == 2) {
    ForVectors<Word>(count, [=](int64_t i, auto lanes) {
      const typename Kind::X x = Kind::ToX(lanes.template Get<Word>(p + i));
      lanes.Put(p + i, x.first), lanes.Put(p + plane + i, x.second);
    });
  }
}

// tile[r][c] += w(c) * x(r). The shorter side is held in registers while the longer passes by.
template <class Kind, class X, class W, class V, int kRows, int kWidth>
BFC_INLINE void MultiplyTile(X x, W w, V (&tile)[kRows][kWidth]) {
  if constexpr (kRows < kWidth) {
    decltype(x(0)) held[kRows];
    BFC_UNROLL for (int r = 0; r < kRows; ++r) held[r] = x(r);
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
      const V passing = w(c);
      BFC_UNROLL for (int r = 0; r < kRows; ++r) {
        tile[r][c] = Kind::MultiplyAdd(passing, held[r], tile[r][c]);
      }
    }
  } else {
    V held[kWidth];
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) held[c] = w(c);
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      const auto passing = x(r);
      BFC_UNROLL for (int c = 0; c < kWidth; ++c) {
        tile[r][c] = Kind::MultiplyAdd(held[c], passing, tile[r][c]);
      }
    }
  }
}

template <class V, int kRows, int kWidth, class Value>
BFC_INLINE void Fill(V (&tile)[kRows][kWidth], Value value) {
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int c = 0; c < kWidth; ++c) tile[r][c] = value(r, c);
  }
}

template <class V, int kRows, int kWidth>
BFC_INLINE void Clear(V (&tile)[kRows][kWidth]) {
  Fill(tile, [](int, int) { return V{}; });
}

// Prefetches each stream once for each cache line, in a loop that is at element `k` and advances by
// `step`. Fewer streams need a longer lead to keep as many lines on their way, and with eight the
// hardware needs no help.
template <class Element, int kStreams>
BFC_INLINE void PrefetchStreams(const Element* const (&streams)[kStreams], int64_t k, int step) {
  if (kStreams >= 8 || k * sizeof(Element) % kCacheLine >= step * sizeof(Element)) return;
  const int lead = L2Lead() ? L2Lead() : 2048 / kStreams;
  BFC_UNROLL for (const Element* stream : streams) PrefetchWeights(Address(stream + k) + lead);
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

// How many rows of x the lane kernel puts in a vector.
template <class Kind>
constexpr int kLaneRows = Min(kTuning.rows_in_a_vector, kLanes<typename Kind::Word>);

// The words between the two parts of prepared x. Any kernel's layout of one part fits in as many.
template <class Kind>
BFC_INLINE int64_t Plane(const Block& block) {
  return RoundUp(block.rows, kLaneRows<Kind>) * PreparedStride<Kind>(block);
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

// The elements in one vector along the depth.
template <class Kind>
constexpr int kDepthRun = kLanes<typename Kind::Value>;

// The last `count` weights of a row of [N, K], padded to a vector. x is zero beyond them.
template <class Kind>
struct RowEnd {
  using Value = typename Kind::Value;

  alignas(kVectorBytes) Value values[kDepthRun<Kind>];

  // `end` is that of all the weights.
  template <class Element>
  BFC_INLINE void Read(const Element* p, int64_t count, const Element* end) {
    Vector<Value> w = end - p >= kDepthRun<Kind> ? Load<Value>(p) : Padded(p, count);
    // Zero times the next row's infinity would be NaN.
    if constexpr (sizeof(Value) > 1) w = KeepFirst<Value>(w, count);
    StoreBits(values, w);
  }

  template <class Element>
  static __attribute__((noinline, cold)) Vector<Value> Padded(const Element* p, int64_t count) {
    return Part{count}.Get<Value>(p);
  }
};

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
    SplitX<Kind>(rows[row], words, Plane<Kind>(block));
  }
}

template <class Word>
void AddSums(const void* from, void* to, int64_t count) {
  const Word* source = static_cast<const Word*>(from);
  Word* target = static_cast<Word*>(to);
  ForVectors<Word>(count, [=](int64_t i, auto lanes) {
    lanes.Put(target + i,
              lanes.template Get<Word>(target + i) + lanes.template Get<Word>(source + i));
  });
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
