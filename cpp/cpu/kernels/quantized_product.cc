// Products with quantized weights.

#include "cpu/kernels/entries.h"
#include "cpu/kernels/outer_product.h"
#include "cpu/kernels/panel_product.h"
#include "cpu/kernels/rounded_activations.h"

namespace bfc::cpu::BFC_ISA {
namespace {

using Float = FloatKind<float>;

// With more rows than this, dequantizing each strip once beats unpacking the codes for every tile.
constexpr int kMaxPanelRows = kFloatTiles.panel.rows * 3 / 2;
// Likewise for unpacking 4-bit codes into L1.
constexpr int kMaxNibbleRows = 5;

// The lines that hold `count` k from `k` on, in `panels` panels from column `n` on.
template <int kBits>
Upcoming CodeLines(const QuantizedProduct& p, int64_t matrix, int64_t n, int panels, int64_t k,
                   int64_t count) {
  using Vectors = PanelVector<kBits>;
  return {Address(Vectors::At(p, matrix, n).codes) + k / kBlock * Vectors::kBlockBytes,
          p.words * kPanel * static_cast<int64_t>(sizeof(uint32_t)), panels,
          CeilDiv(count, kBlock) * Vectors::kBlockBytes};
}

// For PackedProduct, with the sum over K.
template <int kBits>
struct ForwardWeights {
  const QuantizedProduct& p;
  const Block& block;

  void Pack(Region region, Step<Float>* strip) const {
    const auto [k, depth, column, columns] = region;
    for (int v = 0; v < kStripWidth<Float>; ++v) {
      const auto w =
          PanelVector<kBits>::At(p, block.matrix, block.column + column + v * kFloatLanes);
      GroupCursor at = GroupCursor::At(p, block.k + k);
      for (int64_t i = 0; i < depth; i += kBlock, at.Next()) {
        Prefetch(Address(p.scale) +
                 (w.groups +
                  (p.scale_groups * CeilDiv(kStripColumns<Float>, kPanel) + at.group) * kPanel) *
                     sizeof(float));
        w.Dequantize(p, (block.k + k + i) / kBlock, at.group,
                     [&](int j, F32 value) { strip[i + j][v] = value; });
      }
    }
  }

  Upcoming Lines(Region region) const {
    const auto [k, depth, column, columns] = region;
    return CodeLines<kBits>(p, block.matrix, block.column + column,
                            CeilDiv(kStripColumns<Float>, kPanel), block.k + k, depth);
  }
};

// For PackedProduct, with the sum over N: the depth runs across panels, and the columns along K.
template <int kBits>
struct BackwardWeights {
  const QuantizedProduct& p;
  const Block& block;

  void Pack(Region region, Step<Float>* strip) const {
    const auto [n, depth, column, columns] = region;
    constexpr int kBlocks = CeilDiv(kStripColumns<Float>, kBlock);
    const int64_t k = block.column + column;
    int64_t blocks[kBlocks], groups[kBlocks];
    for (int b = 0; b < kBlocks; ++b) {
      blocks[b] = Min(k / kBlock + b, (p.columns - 1) / kBlock);
      groups[b] = blocks[b] * kBlock / p.group_size;
    }
    for (int64_t step = 0; step < depth; step += kFloatLanes) {
      const auto w = PanelVector<kBits>::At(p, block.matrix, block.k + n + step);
      F32 rows[kBlocks * kBlock];
      for (int b = 0; b < kBlocks; ++b) {
        w.Dequantize(p, blocks[b], groups[b],
                     [&](int j, F32 value) { rows[b * kBlock + j] = value; });
      }
      PackTransposed<Float>([&](int i, int64_t) { return rows[k % kBlock + i]; }, step, step + 1,
                            strip);
    }
  }

  Upcoming Lines(Region region) const {
    const auto [n, depth, column, columns] = region;
    return CodeLines<kBits>(p, block.matrix, block.k + n, CeilDiv(depth, kPanel),
                            block.column + column, kStripColumns<Float>);
  }
};

template <class Weights>
void AccumulatePacked(const Product& p, const Block& block, const void* x, Sums sums) {
  PackedProduct<Float>(block, x, Weights{static_cast<const QuantizedProduct&>(p), block},
                       kPackedSteps<Float>, sums);
}

template <class Weights>
void UsePacked(ProductKernel& kernel) {
  kernel.column_step = Max(kStripColumns<Float>, kBlock);
  kernel.short_depth = kPackedSteps<Float>;
  kernel.prepare = PrepareRows<Float>;
  kernel.accumulate = AccumulatePacked<Weights>;
}

template <class Method, int kRows>
void UsePanels(ProductKernel& kernel) {
  kernel.column_step = Method::Codes::kWidth * kFloatLanes;
  kernel.prepare = PrepareBlocks<typename Method::X>;
  kernel.accumulate = AccumulatePanels<Method, kRows>;
}

template <int kBits, bool kZeroPoints>
void UseFloats(ProductKernel& kernel, int64_t rows) {
  constexpr Tile kTile = kFloatTiles.panel, kFlatTile = kFloatTiles.flat;
  if (rows > kMaxPanelRows) return UsePacked<ForwardWeights<kBits>>(kernel);
  if (rows > kFlatTile.rows) {
    return UsePanels<FloatActivations<kBits, kTile.width, kZeroPoints>, kTile.rows>(kernel);
  }
  UsePanels<FloatActivations<kBits, kFlatTile.width, kZeroPoints>, kFlatTile.rows>(kernel);
}

template <template <int> class Method>
void UseIntegers(ProductKernel& kernel, int64_t columns) {
  constexpr Tile kTile = kIntTiles.panel;
  if constexpr (kTile.width * kFloatLanes > 2 * kPanel) {
    // In a narrow layer, much of so wide a tile would be empty.
    if (4 * RoundUp(columns, kTile.width * kFloatLanes) > 5 * RoundUp(columns, kPanel)) {
      return UsePanels<Method<kPanel / kFloatLanes>, kTile.rows>(kernel);
    }
  }
  UsePanels<Method<kTile.width>, kTile.rows>(kernel);
}

void UseRounded(ProductKernel& kernel, const QuantizedProduct& p, int64_t rows) {
  constexpr Tile kFlatTile = kIntTiles.flat;
  if (p.bits == 4) {
    if (rows > kMaxNibbleRows) return UseIntegers<UnpackedNibbles>(kernel, p.columns);
    return UsePanels<NibbleCodes<kFlatTile.width>, kFlatTile.rows>(kernel);
  }
  UseIntegers<ByteCodes>(kernel, p.columns);
}

template <int kBits>
ProductKernel Choose(const QuantizedProduct& p, int64_t rows) {
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(float);
  kernel.depth_step = kBlock;
  kernel.reach = Reach::kAny;
  kernel.add = AddSums<float>;
  kernel.finish = FinishFloats<float>;
  if (p.quantize_x) {
    UseRounded(kernel, p, rows);
  } else if (!p.transpose_w) {
    UsePacked<BackwardWeights<kBits>>(kernel);
  } else {
    p.zero_point ? UseFloats<kBits, true>(kernel, rows) : UseFloats<kBits, false>(kernel, rows);
  }
  return kernel;
}

}  // namespace

ProductKernel ChooseQuantized(const QuantizedProduct& p, int64_t rows) {
  return p.bits == 8 ? Choose<8>(p, rows) : Choose<4>(p, rows);
}

}  // namespace bfc::cpu::BFC_ISA
