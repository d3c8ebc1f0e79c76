// The kernels for convolutions with quantized weights. With float activations, a strip is
// dequantized and the float kernel takes over. With rounded ones, its codes are widened to bytes.

#include "cpu/kernels/entries.h"
#include "cpu/kernels/gathered_tiles.h"
#include "cpu/kernels/runs_of_x.h"

namespace bfc::cpu::BFC_ISA {
namespace {

// The words of a rounded block of x, after its codes: what one code is worth, what cancels the
// excess of `IntMadd`, and the sum of its values.
constexpr int kStepWord = kBlockSteps, kStartWord = kStepWord + 1, kSumWord = kStepWord + 2;
static_assert(kSumWord < kRoundedBlockWords);
// The rows of a packed block of weights, after its codes.
constexpr int kScaleRow = kBlockSteps, kOffsetRow = kScaleRow + 1, kBlockRows = kRoundedBlockRows;
static_assert(kOffsetRow < kBlockRows && kBlockRows <= kRoundedBlockWords);
constexpr int kFetchesInBlock = 4;

void PackFloats(const QuantizedStrip& strip, float* to) {
  const auto [p, k, depth, column, columns] = strip;
  const int64_t vectors = CeilDiv(columns, kFloatLanes);
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t n = column + v * kFloatLanes;
    PrefetchScales(*p, PanelOf(*p, 0, n), k + depth, depth);
    WithPacking(p->packing, [&, p = p, k = k, depth = depth](auto packed) {
      Dequantize<decltype(packed)>(*p, 0, n, k, CeilDiv(depth, kBlock),
                                   reinterpret_cast<F32*>(to) + v, vectors);
    });
  }
}

void Round(const QuantizedProduct& p, const float* x, int64_t blocks, float* to) {
  for (; blocks > 0; blocks -= kRunBlocks, x += kRunDepth) {
    alignas(kCacheLine) float padded[kRunDepth];
    if (blocks < kRunBlocks) {
      for (int i = 0; i < kRunDepth; i += kFloatLanes) {
        Store(padded + i, i < blocks * kBlock ? Load<float>(x + i) : F32{});
      }
    }
    RoundedRun run;
    run.Set(p, blocks < kRunBlocks ? padded : x);
    for (int block = 0; block < Min(blocks, kRunBlocks); ++block, to += kRoundedBlockWords) {
      const uint32_t* const codes = run.words + block * kBlockSteps;
      const uint32_t start = kParts<IntKind> == 1
                                 ? (kUnsignedOffset ? run.start[2 * block] : 0)
                                 : -Excess(reinterpret_cast<const int8_t*>(codes), kBlock);
      __builtin_memcpy(to, codes, kBlock);
      StoreBits(to + kStartWord, start);
      to[kStepWord] = run.step[2 * block], to[kSumWord] = run.sum[2 * block];
    }
  }
}

template <class Packed>
void WidenCodes(const uint32_t* from, const Table& table, int64_t blocks, U32* to, int64_t stride) {
  for (; blocks > 0; --blocks, from += Packed::kWords * kPanel, to += kBlockRows * stride) {
    const auto words = [=](int word) { return Load<uint32_t>(from + word * kPanel); };
    ForSteps<0, kBlockSteps>([&](auto step) BFC_INLINE_LAMBDA {
      to[step * stride] = IntWeights(Packed::template Values<step>(words, table));
    });
  }
}

void PackCodes(const QuantizedStrip& strip, float* packed) {
  const QuantizedProduct& p = *strip.matrix;
  const int64_t vectors = CeilDiv(strip.columns, kFloatLanes), blocks = strip.depth / kBlock;
  const Table table(p.table);
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t n = strip.column + v * kFloatLanes;
    const Outputs outputs[] = {{PanelOf(p, 0, n), n % kPanel}};
    PrefetchScales(p, outputs[0].panel, strip.k + strip.depth, strip.depth);
    WithPacking(p.packing, [&](auto packing) {
      WidenCodes<decltype(packing)>(WordsAt(p, outputs[0].panel, strip.k) + outputs[0].lane, table,
                                    blocks, reinterpret_cast<U32*>(packed) + v, vectors);
    });
    GroupReader<1> scales(p, p.scale, outputs), offsets(p, p.offset, outputs);
    GroupCursor at = GroupCursor::At(p, strip.k);
    F32* to = reinterpret_cast<F32*>(packed) + v;
    for (int64_t block = 0; block < blocks; ++block, at.Next(), to += kBlockRows * vectors) {
      F32 scale[1] = {}, offset[1] = {};
      scales.Read(at.group, scale);
      if (p.offset.values.data) offsets.Read(at.group, offset);
      to[kScaleRow * vectors] = scale[0];
      to[kOffsetRow * vectors] = p.zero_point ? -scales.ZeroPoints(at.group, 0) * scale[0]
                                              : Madd(scale[0], Splat(p.value_bias), offset[0]);
    }
  }
}

// The exact sums of a block fill the registers, so the float totals stay in L1, at `to`.
template <int kRows, int kVectors>
__attribute__((noinline)) void RoundedTile(const GatheredProduct& p, const TileRows& rows) {
  const int64_t* fetch_offsets = rows.fetch_offsets;
  float* const to = rows.to;
  const float* x[kRows];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) x[r] = rows.x[r];
  const auto* w = reinterpret_cast<const U32(*)[kVectors]>(p.strip);
  alignas(kCacheLine) static constexpr float kZeros[kRows * kVectors * kFloatLanes] = {};
  const float* from = rows.from ? rows.from : kZeros;
  const uintptr_t upcoming = p.upcoming;
  for (const int64_t *step = p.step_offsets, *const end = step + p.steps; step < end;
       ++step, w += kBlockRows, from = to) {
    BFC_UNROLL for (int i = 0; i < kFetchesInBlock; ++i) {
      Prefetch<true>(upcoming + *fetch_offsets++);
    }
    const int64_t offset = *step;
    const auto word = [&](int r, int i) { return Splat(LoadBits<uint32_t>(x[r] + offset + i)); };
    U32 exact[kRows][kVectors];
    Fill(exact, [&](int r, int) { return word(r, kStartWord); });
    _Pragma("GCC unroll 2") for (int i = 0; i < kBlockSteps; ++i) {
      MultiplyTile<IntKind>([&](int r) { return ToIntX(word(r, i)); },
                            [&](int v) { return w[i][v]; }, exact);
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 worth = F32(word(r, kStepWord));
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = (r * kVectors + v) * kFloatLanes;
        Store(to + at,
              Madd(ToFloats(exact[r][v]) * worth, F32(w[kScaleRow][v]), Load<float>(from + at)));
      }
    }
  }
}

void AddOffsets(const GatheredProduct& p, const float* const* x, int rows, int64_t vectors,
                float* to) {
  for (int r = 0; r < rows; ++r) {
    for (int64_t v = 0; v < vectors; ++v, to += kFloatLanes) {
      const F32* offset = reinterpret_cast<const F32*>(p.strip) + kOffsetRow * vectors + v;
      F32 total = Load<float>(to);
      for (int64_t step = 0; step < p.steps; ++step, offset += kBlockRows * vectors) {
        total = Madd(Splat(x[r][p.step_offsets[step] + kSumWord]), *offset, total);
      }
      Store(to, total);
    }
  }
}

template <bool kHasOffsets>
void MultiplyRounded(const GatheredProduct& p) {
  const int64_t vectors = CeilDiv(p.columns, kFloatLanes);
  decltype(&RoundedTile<1, 1>) tall = nullptr, low = nullptr;
  WithConstant<kTileVectors>(vectors, [&](auto width) {
    tall = RoundedTile<kTileRows, width>, low = RoundedTile<kTileRows - 1, width>;
  });
  ForGatheredTiles(p, p.steps * kFetchesInBlock, false, [&](const TileRows& rows) {
    (rows.count == kTileRows ? tall : low)(p, rows);
    if (kHasOffsets) AddOffsets(p, rows.x, rows.count, vectors, rows.to);
  });
}

}  // namespace

const QuantizedWindowKernels kQuantizedWindowKernels = {
    PackFloats, Round, PackCodes, MultiplyRounded<false>, MultiplyRounded<true>};

}  // namespace bfc::cpu::BFC_ISA
