// Products that stream quantized weights from memory to registers. Each block of 32 codes is
// multiplied as it is, and its sum is scaled afterwards.

#pragma once

#include "cpu/kernels/panels.h"

namespace bfc::cpu::BFC_ISA {

// Each method below adds one block of one tile to `sums`. `x` points at the tile's first block.

template <int kBitsOfCode, bool kZeroPoints>
struct FloatActivations {
  static constexpr int kBits = kBitsOfCode;
  static constexpr Tile kTile = kPanelTile;
  using Vectors = PanelVector<kBits>;
  struct X {
    float values[kBlock];
  };

  static BFC_INLINE int64_t RowBytes(const Block& block) {
    return PreparedStride<FloatKind<float>>(block) * sizeof(float);
  }

  template <int kRows, int kWidth, class Add>
  static BFC_INLINE void Multiply(const X* const (&x)[kRows], const Vectors (&w)[kWidth],
                                  int64_t block, const int8_t* zero_point, int64_t group, Add add) {
    F32 tile[kRows][kWidth], zero[kWidth];
    Clear(tile);
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) zero[v] =
        w[v].Zero(kZeroPoints ? zero_point : nullptr, group);
    _Pragma("GCC unroll 1") for (int word = 0; word < Vectors::kWords; ++word) {
      BFC_UNROLL for (int i = 0; i < Vectors::kCodes; ++i) {
        const auto value = [&](int r) {
          return Splat(x[r][block].values[word * Vectors::kCodes + i]);
        };
        const auto code = [&](int v) {
          return __builtin_convertvector(Code<kBits>(w[v].Words(block, word), i), F32) - zero[v];
        };
        MultiplyTile<FloatKind<float>>(value, code, tile);
      }
    }
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      BFC_UNROLL for (int r = 0; r < kRows; ++r) add(r, v, tile[r][v]);
    }
  }
};

// A block of x, rounded to int8. Where 8-bit weights are multiplied as pairs of int16, so is x.
template <int kBits>
struct RoundedBlock {
  static constexpr bool kPairs = kBits == 8 && kIntDepth == 2;
  using Code = std::conditional_t<kPairs, int16_t, int8_t>;
  static constexpr int kSteps = kBlock * sizeof(Code) / 4;

  // A word of weights splits most cheaply into its even and its odd bytes.
  static constexpr int Source(int i) { return kPairs ? i / 4 * 4 + i % 2 * 2 + i % 4 / 2 : i; }

  Code codes[kBlock];  // codes[i] is that of value Source(i)
  float step;
  float minus_sum;  // of the codes, for taking offsets and zero points out of a product
};

template <int kBitsOfCode>
struct Int8Activations {
  static constexpr int kBits = kBitsOfCode;
  // The masks for nibbles take the registers of a row or two.
  static constexpr Tile kTile = {
      kBits == 4 && kIntPanelTile.rows > 4 ? kIntPanelTile.rows - 2 : kIntPanelTile.rows,
      kIntPanelTile.width};
  using Vectors = PanelVector<kBits>;
  using X = RoundedBlock<kBits>;

  static BFC_INLINE int64_t RowBytes(const Block& block) {
    return CeilDiv(block.depth, kBlock) * sizeof(X);
  }

  template <int kRows, int kWidth, class Add>
  static BFC_INLINE void Multiply(const X* const (&x)[kRows], const Vectors (&w)[kWidth],
                                  int64_t block, const int8_t* zero_point, int64_t group, Add add) {
    U32 tile[kRows][kWidth];
    Clear(tile);
    BFC_UNROLL for (int step = 0; step < X::kSteps; ++step) {
      const auto value = [&](int r) {
        return Splat(LoadBits<uint32_t>(x[r][block].codes + step * kBlock / X::kSteps));
      };
      MultiplyTile<Int8Activations>(value, [&](int v) { return Codes(w[v], block, step); }, tile);
    }
    constexpr float kOffset = kBits == 8 ? kWeightOffset : 8;
    const auto finish = [&](auto has_offset) __attribute__((always_inline)) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        const F32 offset = w[v].Zero(zero_point, group) + kOffset;
        BFC_UNROLL for (int r = 0; r < kRows; ++r) {
          // These integers stay below 2^24, so floats hold them exactly.
          F32 total =
              __builtin_convertvector(I32(kBits == 8 ? tile[r][v] : NibbleTotals(tile[r][v])), F32);
          if (has_offset) total = Madd(offset, Splat(x[r][block].minus_sum), total);
          add(r, v, total * x[r][block].step);
        }
      }
    };
    zero_point || kOffset != 0 ? finish(std::true_type{}) : finish(std::false_type{});
  }

  static BFC_INLINE U32 Codes(const Vectors& w, int64_t block, int step) {
    const U32 words = w.Words(block, step * Vectors::kWords / X::kSteps);
    // Flipping a code's top bit adds half its range, which makes it unsigned.
    if (kBits == 4) return (words ^ 0x88888888) >> (step % 2 * 4) & 0x0f0f0f0f;
    if (X::kPairs) return U32(I16(step % 2 ? U16(words) : U16(words) << 8) >> 8);
    return words ^ 0x01010101u * kWeightOffset;
  }

  static BFC_INLINE U32 MultiplyAdd(U32 w, U32 x, U32 sums) {
    return kBits == 8 ? IntMadd(w, x, sums) : NibbleMadd(w, x, sums);
  }
};

// Adds all of a block's depth to one tile of sums, whose panels are `apart` columns apart.
// Meanwhile, the codes that lie `ahead` bytes further on are prefetched, `pace` bytes for each 32
// codes.
template <class Method, int kRows, int kWidth>
__attribute__((noinline)) void PanelTile(const QuantizedProduct& p, const Block& block,
                                         const char* prepared, int64_t column, int64_t apart,
                                         Rows<float> sums, int64_t ahead, int64_t pace) {
  using Vectors = typename Method::Vectors;
  const typename Method::X* x[kRows];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    x[r] = reinterpret_cast<const typename Method::X*>(prepared + r * Method::RowBytes(block));
  }
  // A tile starts at a panel, so its vectors within one are at fixed offsets from the first.
  constexpr int kPerPanel = kPanel / kFloatLanes;
  Vectors w[kWidth];
  BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
    w[v] = Vectors::At(p, block.matrix,
                       (block.column + column + v / kPerPanel * apart) / kPanel * kPanel);
    w[v].codes += block.k / kBlock * Vectors::kWords * kPanel + v % kPerPanel * kFloatLanes;
    w[v].groups += v % kPerPanel * kFloatLanes;
  }
  const float* const scale = p.scale;
  const int8_t* const zero_point = p.zero_point;
  GroupCursor at = GroupCursor::At(p, block.k);
  for (int64_t b = 0, blocks = CeilDiv(block.depth, kBlock); b < blocks;
       ++b, ahead += pace, at.Next()) {
    BFC_UNROLL for (int v = 0; v < kWidth; v += kPerPanel) {
      BFC_UNROLL for (int i = 0; i < Vectors::kBlockBytes; i += kCacheLine)
          Prefetch(Address(w[v].codes) + ahead + i);
      Prefetch(Address(scale) + (w[v].groups + (at.group + 8) * kPanel) * sizeof(float));
    }
    Method::Multiply(x, w, b, zero_point, at.group,
                     [&](int r, int v, F32 total) __attribute__((always_inline)) {
                       float* to = sums[r] + v / kPerPanel * apart + v % kPerPanel * kFloatLanes;
                       Store(to, Madd(total, w[v].Scale(scale, at.group), Load<float>(to)));
                     });
  }
}

// Enough vectors for one or two rows to keep the multipliers busy.
constexpr int kWidePanelTile = 4;

// The block is cut into runs of panels, and a tile takes one from each, so that streams are long.
template <class Method, int kRows, int kWidth>
void PanelProduct(const QuantizedProduct& p, const Block& block, const void* prepared, Sums sums) {
  constexpr int kColumns = kWidth * kFloatLanes, kBlockBytes = Method::Vectors::kBlockBytes;
  static_assert(kColumns % kPanel == 0);
  // One tile prefetches just ahead of itself. Several share out the next panels.
  const int64_t tiles = CeilDiv(block.rows, kRows), pace = CeilDiv(kBlockBytes, tiles);
  const int64_t start = tiles == 1 ? 2048 : kPanel * p.words * sizeof(uint32_t);
  const int64_t run = CeilDiv(block.columns, kColumns) * kPanel;
  for (int64_t column = 0; column < run; column += kPanel) {
    int64_t ahead = start;
    ForRowTiles<kRows>(0, block.rows, [&](int row, auto rows) {
      const char* x = static_cast<const char*>(prepared) + row * Method::RowBytes(block);
      PanelTile<Method, rows, kWidth>(p, block, x, column, run,
                                      RowsOf<float>(sums).From(row, column), ahead, pace);
      ahead += CeilDiv(block.depth, kBlock) * pace;
    });
  }
}

template <class Method>
void AccumulatePanels(const Product& product, const Block& block, const void* x, Sums sums) {
  const auto& p = static_cast<const QuantizedProduct&>(product);
  if (block.rows <= 2) return PanelProduct<Method, 2, kWidePanelTile>(p, block, x, sums);
  PanelProduct<Method, Method::kTile.rows, Method::kTile.width>(p, block, x, sums);
}

}  // namespace bfc::cpu::BFC_ISA
