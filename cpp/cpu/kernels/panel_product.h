// Products that stream quantized weights from memory. Each block of 32 codes is multiplied as it
// is, by every row of x, and its sums are scaled afterwards.
//
// A method holds one block of one tile of columns. Its `X` is a block of one row of x, and its
// `Multiply` gives the sums of some rows, which lack only the weights' scales.

#pragma once

#include "cpu/kernels/panels.h"

namespace bfc::cpu::BFC_ISA {

// One block of the codes of a tile of columns, which spans one or more panels.
template <int kBitsOfCode, int kVectors>
struct TileCodes {
  static constexpr int kBits = kBitsOfCode, kWidth = kVectors;
  static constexpr int kPerPanel = kPanel / kFloatLanes, kPanels = kWidth / kPerPanel;
  static_assert(kWidth % kPerPanel == 0);

  const uint32_t* panels[kPanels];
  const F32* zeros;  // the zero points, or null

  BFC_INLINE U32 Words(int v, int word) const {
    return Load<uint32_t>(panels[v / kPerPanel] + word * kPanel + v % kPerPanel * kFloatLanes);
  }

  BFC_INLINE void PrefetchAhead() const {
    BFC_UNROLL for (const uint32_t* panel : panels) {
      BFC_UNROLL for (int i = 0; i < PanelVector<kBits>::kBlockBytes; i += kCacheLine) {
        Prefetch(Address(panel) + 12 * kCacheLine + i);
      }
    }
  }
};

struct FloatBlock {
  float values[kBlock];

  BFC_INLINE void Set(const float* from) { __builtin_memcpy(values, from, sizeof values); }
};

template <int kBits, int kWidth, bool kZeroPoints>
struct FloatActivations {
  using Codes = TileCodes<kBits, kWidth>;
  using X = FloatBlock;
  static constexpr int kCodes = PanelVector<kBits>::kCodes;

  const Codes w;

  template <int kRows>
  BFC_INLINE void Multiply(const X* x, F32 (&tile)[kRows][kWidth]) const {
    Clear(tile);
    _Pragma("GCC unroll 1") for (int word = 0; word < kBlock / kCodes; ++word) {
      BFC_UNROLL for (int i = 0; i < kCodes; ++i) {
        const auto value = [&](int r) { return Splat(x[r].values[word * kCodes + i]); };
        const auto code = [&](int v) {
          const F32 stored = Code<kBits>(w.Words(v, word), i);
          return kZeroPoints ? stored - w.zeros[v] : stored;
        };
        MultiplyTile<FloatKind<float>>(value, code, tile);
      }
    }
  }
};

// Lays x out as [block][row], which is the order of its use.
template <class X>
void PrepareBlocks(const Product& p, const Block& block, void* x) {
  constexpr int kStep = 16 * kBlock;
  for (int64_t row = 0; row < block.rows; ++row) {
    X* to = static_cast<X*>(x) + row;
    for (int64_t k = 0; k < block.depth; k += kStep) {
      alignas(kCacheLine) float values[kStep];
      const int64_t count = Min(kStep, block.depth - k);
      Convert(p.x, XOffset(p, block) + row * p.depth + k, count, values);
      for (int64_t i = count; i % kBlock; ++i) values[i] = 0;
      for (int64_t i = 0; i < count; i += kBlock, to += block.rows) to->Set(values + i);
    }
  }
}

// The block is cut into runs of panels, and a tile takes one from each, so that streams are long.
template <class Method, int kRows>
void AccumulatePanels(const Product& product, const Block& block, const void* prepared, Sums sums) {
  using Codes = typename Method::Codes;
  using Vectors = PanelVector<Codes::kBits>;
  constexpr int kWidth = Codes::kWidth, kPerPanel = Codes::kPerPanel, kPanels = Codes::kPanels;
  // A good prefetcher keeps up by itself once a tile reads enough lines at a time.
  constexpr bool kPrefetch = kWeakPrefetcher || kPanels * Vectors::kBlockBytes <= 8 * kCacheLine;
  const auto& p = static_cast<const QuantizedProduct&>(product);
  const float* const scale = p.scale;
  const int8_t* const zero_point = p.zero_point;
  const int64_t run = CeilDiv(block.columns, kPanels * kPanel) * kPanel;
  const int rows = block.rows;
  const GroupCursor start = GroupCursor::At(p, block.k);
  const auto* const first_x = static_cast<const typename Method::X*>(prepared);
  const auto* const end_x = first_x + CeilDiv(block.depth, kBlock) * rows;

  for (int64_t column = 0; column < run; column += kPanel) {
    F32 totals[kMaxBlockRows][kWidth], scales[kWidth], zeros[kWidth];
    for (int row = 0; row < rows; ++row) {
      BFC_UNROLL for (F32& total : totals[row]) total = F32{};
    }
    Codes codes;
    codes.zeros = zero_point ? zeros : nullptr;
    int64_t groups[kPanels];
    BFC_UNROLL for (int i = 0; i < kPanels; ++i) {
      const Vectors w = Vectors::At(p, block.matrix, block.column + column + i * run);
      codes.panels[i] = w.codes + block.k / kBlock * Vectors::kWords * kPanel;
      groups[i] = w.groups;
    }
    GroupCursor at = start;
    for (const auto* x = first_x; x < end_x; x += rows, at.Next()) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        const int64_t i = groups[v / kPerPanel] + at.group * kPanel + v % kPerPanel * kFloatLanes;
        scales[v] = Load<float>(scale + i);
        if (kPrefetch && v % kPerPanel == 0) Prefetch(Address(scale + i) + 8 * kCacheLine);
      }
      for (int v = 0; zero_point && v < kWidth; ++v) {
        zeros[v] = Load<float>(zero_point + groups[v / kPerPanel] + at.group * kPanel +
                               v % kPerPanel * kFloatLanes);
      }
      if constexpr (kPrefetch) codes.PrefetchAhead();
      const Method method{codes};
      ForRowTiles<kRows>(0, rows, [&](int row, auto count) __attribute__((always_inline)) {
        constexpr int kCount = decltype(count)::value;
        asm volatile("" ::: "memory");  // Or GCC would first copy the codes to the stack.
        F32 tile[kCount][kWidth];
        method.Multiply(x + row, tile);
        BFC_UNROLL for (int r = 0; r < kCount; ++r) {
          BFC_UNROLL for (int v = 0; v < kWidth; ++v) totals[row + r][v] += tile[r][v] * scales[v];
        }
      });
      BFC_UNROLL for (const uint32_t*& panel : codes.panels) panel += Vectors::kWords * kPanel;
    }
    for (int row = 0; row < rows; ++row) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        float* to =
            RowsOf<float>(sums)[row] + column + v / kPerPanel * run + v % kPerPanel * kFloatLanes;
        Store(to, Load<float>(to) + totals[row][v]);
      }
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
