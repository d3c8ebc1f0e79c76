// Products with quantized weights.

#include "cpu/kernels/entries.h"
#include "cpu/kernels/outer_product.h"
#include "cpu/kernels/panel_product.h"

namespace bfc::cpu::BFC_ISA {
namespace {

using Float = FloatKind<float>;

// With more rows than this, dequantizing each strip once beats unpacking the codes for every tile.
constexpr int kMaxPanelRows = kPanelTile.rows * 3 / 2;

// Takes the same steps as `round_activations` in Python, so that both round every value alike.
template <int kBits>
void RoundBlock(const float* x, RoundedBlock<kBits>& to) {
  constexpr int kCount = kBlock / kFloatLanes;
  // Compared as integers, NaN is larger than infinity, and so is never lost.
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 sizes = {};
  BFC_UNROLL for (int i = 0; i < kCount; ++i) sizes =
      larger(sizes, LoadBits<I32>(x + i * kFloatLanes) & INT32_MAX);
  const int32_t bits = Reduce(sizes, larger);
  if (bits >= 0x7f800000) {
    to = {{}, __builtin_nanf(""), 0};
    return;
  }
  const float largest = LoadBits<float>(&bits), inverse = largest > 1e-36f ? 127 / largest : 0;
  F32 sum = {};
  int32_t codes[kBlock];
  BFC_UNROLL for (int i = 0; i < kCount; ++i) {
    const F32 rounded = RoundToEven(Load<float>(x + i * kFloatLanes) * inverse);
    Store(codes + i * kFloatLanes, __builtin_convertvector(rounded, I32));
    sum += rounded;
  }
  for (int i = 0; i < kBlock; ++i) to.codes[i] = codes[to.Source(i)];
  to.step = largest * static_cast<float>(1.0 / 127);
  to.minus_sum = -SumLanes(sum);
}

template <int kBits>
void PrepareRounded(const Product& p, const Block& block, void* x) {
  constexpr int kStep = 16 * kBlock;
  auto* to = static_cast<RoundedBlock<kBits>*>(x);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t k = 0; k < block.depth; k += kStep) {
      alignas(kCacheLine) float values[kStep];
      const int64_t count = Min(kStep, block.depth - k);
      Convert(p.x, XOffset(p, block) + row * p.depth + k, count, values);
      for (int64_t i = count; i % kBlock; ++i) values[i] = 0;
      for (int64_t i = 0; i < count; i += kBlock) RoundBlock(values + i, *to++);
    }
  }
}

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
    for (int v = 0; v < kOuterTile.width; ++v) {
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
                       kPackedSteps, sums);
}

template <int kBits>
ProductKernel Choose(const QuantizedProduct& p, int64_t rows) {
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(float);
  kernel.column_step = kWidePanelTile * kFloatLanes;
  kernel.depth_step = kBlock;
  kernel.reach = Reach::kAny;
  kernel.prepare = p.quantize_x ? PrepareRounded<kBits> : PrepareRows<Float>;
  kernel.add = AddSums<float>;
  kernel.finish = FinishFloats<float>;
  if (p.quantize_x) {
    kernel.accumulate = AccumulatePanels<Int8Activations<kBits>>;
  } else if (!p.transpose_w) {
    kernel.accumulate = AccumulatePacked<BackwardWeights<kBits>>;
    kernel.short_depth = 2 * kPackedSteps;
  } else if (rows > kMaxPanelRows) {
    kernel.accumulate = AccumulatePacked<ForwardWeights<kBits>>;
    kernel.short_depth = 2 * kPackedSteps;
  } else if (p.zero_point) {
    kernel.accumulate = AccumulatePanels<FloatActivations<kBits, true>>;
  } else {
    kernel.accumulate = AccumulatePanels<FloatActivations<kBits, false>>;
  }
  return kernel;
}

}  // namespace

ProductKernel ChooseQuantized(const QuantizedProduct& p, int64_t rows) {
  return p.bits == 8 ? Choose<8>(p, rows) : Choose<4>(p, rows);
}

}  // namespace bfc::cpu::BFC_ISA
