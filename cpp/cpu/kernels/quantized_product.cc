// Chooses among the kernels for quantized weights.
//
// With a few rows, unpacking is most of the work, so each packing has kernels that do it in
// registers. With more, codes are widened to bytes, or dequantized.

#include "cpu/kernels/outer_product.h"
#include "cpu/kernels/panel_product.h"
#include "cpu/kernels/rounded_activations.h"
#include "cpu/kernels/rounded_strips.h"

namespace bfc::cpu::BFC_ISA {

ProductKernel RoundedGroupsKernel();  // in rounded_groups.cc

namespace {

using Float = FloatKind<float>;

constexpr Tile kStrip = kTuning.rounded_strip;
constexpr bool kHasStrips = kStrip.rows > 0;

// With more rows than this, dequantizing each strip once beats unpacking the codes for every tile.
constexpr int kMaxPanelRows = kFloatTiles.panel.rows * 3 / 2;
// Likewise for unpacking codes to bytes in L1.
constexpr int kMaxFlatRows = kHasStrips ? 2 * kIntTiles.flat.rows : 5;
// Each number of rows in a tile is one more copy of a kernel, for each packing.
constexpr int kFlatRows = 2;

// What PackedProduct needs of the weights, for either direction.
struct Dequantizer {
  const QuantizedProduct& p;
  const Block& block;

  void Write(int64_t n, int64_t k, int64_t blocks, F32* to, int64_t stride) const {
    WithPacking(p.packing, [&](auto packed) {
      Dequantize<decltype(packed)>(p, block.matrix, n, k, blocks, to, stride);
    });
  }
};

// The sum runs over K.
struct ForwardWeights : Dequantizer {
  void Pack(Region region, Step<Float>* strip) const {
    const auto [k, depth, column, columns] = region;
    for (int v = 0; v < kStripWidth<Float>; ++v) {
      const int64_t n = block.column + column + v * kFloatLanes;
      PrefetchScales(p, PanelOf(p, block.matrix, n + kStripColumns<Float>), block.k + k, depth);
      Write(n, block.k + k, CeilDiv(depth, kBlock), &strip[0][v], kStripWidth<Float>);
    }
  }

  Upcoming Lines(Region region) const {
    const auto [k, depth, column, columns] = region;
    return CodeLines(p, block.matrix, block.column + column, CeilDiv(kStripColumns<Float>, kPanel),
                     block.k + k, depth);
  }
};

// The sum runs over N: the depth goes across panels, and the columns along K.
struct BackwardWeights : Dequantizer {
  void Pack(Region region, Step<Float>* strip) const {
    const auto [n, depth, column, columns] = region;
    constexpr int kBlocks = CeilDiv(kStripColumns<Float>, kBlock);
    const int64_t k = block.column + column, first = k / kBlock * kBlock;
    const int64_t blocks = Min(kBlocks, CeilDiv(p.columns - first, kBlock));
    // Columns beyond the last block are never stored.
    F32 rows[kBlocks * kBlock];
    for (int64_t i = blocks * kBlock; i < kBlocks * kBlock; ++i) rows[i] = F32{};
    for (int64_t step = 0; step < depth; step += kFloatLanes) {
      Write(block.k + n + step, first, blocks, rows, 1);
      PackTransposed<Float>([&](int i, int64_t) { return rows[k - first + i]; }, step, step + 1,
                            strip);
    }
  }

  Upcoming Lines(Region region) const {
    const auto [n, depth, column, columns] = region;
    return CodeLines(p, block.matrix, block.k + n, CeilDiv(depth, kPanel), block.column + column,
                     kStripColumns<Float>);
  }
};

template <class Weights>
void AccumulatePacked(const Product& p, const Block& block, const void* x, Sums sums) {
  PackedProduct<Float>(block, x, Weights{{static_cast<const QuantizedProduct&>(p), block}},
                       kPackedSteps<Float>, sums);
}

template <class Weights>
void UsePacked(ProductKernel& kernel) {
  kernel.column_step = Max(kStripColumns<Float>, kBlock);
  kernel.short_depth = kPackedSteps<Float>;
  kernel.prepare = PrepareRows<Float>;
  kernel.accumulate = AccumulatePacked<Weights>;
}

template <class Method, int kRows, Extras kExtras = Extras::kAny>
void UsePanels(ProductKernel& kernel) {
  kernel.column_step = Method::Tile::kWidth * kFloatLanes;
  kernel.finest_step = kPanel;
  kernel.prepare = PrepareBlocks<typename Method::X>;
  kernel.accumulate = AccumulatePanels<Method, kRows, kExtras>;
}

// Takes a kernel for one row, if the weights have no extras or those that are usual for their
// packing. Each such kernel is one more copy, so other extras go to a general one.
template <class Method>
bool UseOneRow(ProductKernel& kernel, const QuantizedProduct& p) {
  using Packed = typename Method::Tile::Packed;
  // With split blocks and floats, the general kernel is the faster.
  constexpr bool kRounds = !std::is_same_v<typename Method::X, FloatBlock>;
  constexpr Extras kUsual = Packed::kBits <= 5 && !Packed::kIsIndex ? Extras::kOffsets
                            : Packed::kBits == 6 && kRounds         ? Extras::kSplitBlocks
                                                                    : Extras::kNone;
  const Extras extras = ExtrasOf(p);
  if (extras == kUsual) UsePanels<Method, 1, kUsual>(kernel);
  if (extras == Extras::kNone) UsePanels<Method, 1, Extras::kNone>(kernel);
  return extras == kUsual || extras == Extras::kNone;
}

void UseFloats(ProductKernel& kernel, const QuantizedProduct& p, int64_t rows) {
  constexpr Tile kTile = kFloatTiles.panel, kFlat = kFloatTiles.flat;
  if (rows > kMaxPanelRows) return UsePacked<ForwardWeights>(kernel);
  WithPacking(p.packing, [&](auto packed) {
    using Packed = decltype(packed);
    constexpr bool kHasOwn =
        std::is_same_v<Packed, ByteCodes> || std::is_same_v<Packed, NibbleCodes>;
    constexpr int kRows = kHasOwn ? kFlat.rows : kFlatRows;
    using Flat = FloatActivations<Packed, kFlat.width>;
    if (rows == 1 && UseOneRow<Flat>(kernel, p)) return;
    if (rows <= kRows) return UsePanels<Flat, kRows>(kernel);
    using Read = std::conditional_t<kHasOwn, Packed, ByteCodes>;
    UsePanels<FloatActivations<Read, kTile.width>, kTile.rows>(kernel);
  });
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

template <int kWidth>
using ByteValues = WideValues<ByteCodes, kWidth>;

template <class Strips>
void UseStrips(ProductKernel& kernel) {
  kernel.column_step = RoundUp(Strips::kColumns, kPanel);
  kernel.prepare = Strips::Prepare;
  kernel.accumulate = Strips::Accumulate;
}

void UseRounded(ProductKernel& kernel, const QuantizedProduct& p, int64_t rows) {
  constexpr Tile kFlat = kIntTiles.flat;
  WithPacking(p.packing, [&](auto packed) {
    using Packed = decltype(packed);
    using Flat =
        std::conditional_t<Packed::kIsIndex || Packed::kBits == 8, WideValues<Packed, kFlat.width>,
                           SmallValues<Packed, kFlat.width>>;
    if (rows == 1 && UseOneRow<Flat>(kernel, p)) return;
    constexpr bool kIsBytes = std::is_same_v<Packed, ByteCodes>;
    if constexpr (std::is_same_v<Packed, NibbleCodes> || (kIsBytes && kHasStrips)) {
      if (rows <= kMaxFlatRows) return UsePanels<Flat, kFlat.rows>(kernel);
    } else if constexpr (!kIsBytes) {
      if (rows <= kFlatRows) return UsePanels<Flat, kFlatRows>(kernel);
    }
    if constexpr (kHasStrips) {
      UseStrips<RoundedStrips<kStrip.rows, kStrip.width>>(kernel);
    } else if constexpr (std::is_same_v<Packed, NibbleCodes>) {
      UseIntegers<UnpackedNibbles>(kernel, p.columns);
    } else {
      UseIntegers<ByteValues>(kernel, p.columns);
    }
  });
}

}  // namespace

ProductKernel ChooseQuantized(const QuantizedProduct& p, int64_t rows) {
  const int most_flat_rows = p.packing == kNibblePacking ? kMaxFlatRows : kFlatRows;
  if (p.x_by_group && rows > most_flat_rows) return RoundedGroupsKernel();
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(float);
  kernel.depth_step = kBlock;
  kernel.reach = Reach::kAny;
  kernel.add = AddSums<float>;
  kernel.finish = FinishFloats<float>;
  if (p.quantize_x) {
    UseRounded(kernel, p, rows);
  } else if (!p.transpose_w) {
    UsePacked<BackwardWeights>(kernel);
  } else {
    UseFloats(kernel, p, rows);
  }
  return kernel;
}

}  // namespace bfc::cpu::BFC_ISA
