// Products of many rows of x, rounded to int8, with quantized weights. It is for targets that have
// an instruction for dot products of bytes.
//
// The codes of a few columns are unpacked into L1 for a run of the depth, and their scales become
// floats. Tiles of rows then pass by that strip. A tile keeps both its integer sums and its float
// totals in registers, so a block of one row and one vector of columns takes the multipliers ten
// instructions: eight dot products, and two that scale their sum.

#pragma once

#include "cpu/kernels/outer_product.h"
#include "cpu/kernels/rounded_activations.h"

namespace bfc::cpu::BFC_ISA {

// How often the weights' scales change. Scales that last a whole run are applied once, at its end.
enum class ScaleEach { kHalf, kBlock, kRun };

template <int kTileRows, int kWidth>
struct RoundedStrips {
  static constexpr int kColumns = kWidth * kFloatLanes, kPanels = CeilDiv(kColumns, kPanel);

  struct Strip {
    U32 codes[kRunSteps][kWidth];
    F32 scales[kRunHalves][kWidth], offsets[kRunHalves][kWidth];
    int halves;
    bool has_offsets;  // Zero points count as offsets.
  };

  // Lays x out as [run][row], which is the order of its use.
  static void Prepare(const Product& product, const Block& block, void* x) {
    static_assert(sizeof(RoundedRun) <= (kBlock + kPreparedPadding) * sizeof(float));
    const auto& p = static_cast<const QuantizedProduct&>(product);
    ForRunsOfX(p, block, [&](int64_t row, int64_t k, const float* values) {
      static_cast<RoundedRun*>(x)[k / kRunDepth * block.rows + row].Set(p, values);
    });
  }

  // Fills one vector of columns of a strip.
  template <class Packed>
  static void Unpack(const uint32_t* from, const Table& table, int blocks, U32* to) {
    for (; blocks > 0; --blocks, from += Packed::kWords * kPanel, to += kBlockSteps * kWidth) {
      const auto words = [=](int word) { return Load<uint32_t>(from + word * kPanel); };
      ForSteps<0, kBlockSteps / 2>([&](auto pair) BFC_INLINE_LAMBDA {
        TwoParts steps = {IntWeights(Packed::template Values<2 * pair>(words, table)),
                          IntWeights(Packed::template Values<2 * pair + 1>(words, table))};
#if defined(BFC_HAS_i8mm)
        steps = Squares::Columns(steps.first, steps.second);
#endif
        to[2 * pair * kWidth] = steps.first, to[(2 * pair + 1) * kWidth] = steps.second;
      });
    }
  }

  // The exact products of a tile over kSteps steps, from the start of `half` on.
  template <int kSteps, int kRows>
  static BFC_INLINE void Dots(const RoundedRun* x, const Strip& strip, int half,
                              U32 (&sums)[kRows][kWidth]) {
    const int64_t first = int64_t{half} * (kBlockSteps / 2);
    const auto* codes = strip.codes + first;
#if defined(BFC_HAS_i8mm)
    constexpr int kPairs = CeilDiv(kRows, 2);
    U32 squares[kPairs][2 * kWidth];
    Clear(squares);
    BFC_UNROLL for (int step = 0; step < kSteps; step += 2) {
      const auto rows = [&](int pair) {
        const RoundedRun &upper = x[2 * pair], &lower = x[Min(2 * pair + 1, kRows - 1)];
        return Squares::Rows(upper.words + first + step, lower.words + first + step);
      };
      MultiplyTile<Squares>(rows, [&](int i) { return codes[step + i % 2][i / 2]; }, squares);
    }
    Fill(sums, [&](int r, int v) {
      return Squares::Row(squares[r / 2][2 * v], squares[r / 2][2 * v + 1], r % 2);
    });
#else
    Fill(sums, [&](int r, int) { return kUnsignedOffset ? Splat(x[r].start[half]) : U32{}; });
    BFC_UNROLL for (int step = 0; step < kSteps; ++step) {
      MultiplyTile<IntKind>([&](int r) { return ToIntX(Splat(x[r].words[first + step])); },
                            [&](int v) { return codes[step][v]; }, sums);
    }
#endif
  }

  // sums += x . strip. For each group it also fetches `share` lines of each of the next strip's
  // panels, so that memory works at an even pace.
  template <int kRows, ScaleEach kEach>
  static __attribute__((noinline)) void Multiply(const RoundedRun* x, const Strip& strip,
                                                 Rows<float> sums, Upcoming& next, int share) {
    uintptr_t ahead = next.address + next.offset;
    const uintptr_t end = next.address + next.bytes, stride = next.stride;
    constexpr int kHalves = kEach == ScaleEach::kHalf ? 1 : 2;
    F32 totals[kRows][kWidth];
    Clear(totals);
    for (int half = 0; half < strip.halves; half += kHalves) {
      for (int line = 0; line < share && ahead < end; ++line, ahead += kCacheLine) {
        BFC_UNROLL for (int i = 0; i < kPanels; ++i) Prefetch<kLargeL2>(ahead + i * stride);
      }
      U32 exact[kRows][kWidth];
      Dots<kHalves * kBlockSteps / 2>(x, strip, half, exact);
      Fill(totals, [&](int r, int v) {
        const F32 dot = ToFloats(exact[r][v]), step = Splat(x[r].step[half]);
        return kEach == ScaleEach::kRun ? Madd(dot, step, totals[r][v])
                                        : Madd(dot * step, strip.scales[half][v], totals[r][v]);
      });
    }
    next.offset = ahead - next.address;
    if (kEach == ScaleEach::kRun) {
      Fill(totals, [&](int r, int v) { return totals[r][v] * strip.scales[0][v]; });
    }
    for (int half = 0; strip.has_offsets && half < strip.halves; half += kHalves) {
      MultiplyTile<FloatKind<float>>([&](int r) { return Splat(x[r].sum[half]); },
                                     [&](int v) { return strip.offsets[half][v]; }, totals);
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        float* to = sums[r] + v * kFloatLanes;
        Store(to, Load<float>(to) + totals[r][v]);
      }
    }
  }

  static void Accumulate(const Product& product, const Block& block, const void* prepared,
                         Sums sums) {
    const auto& p = static_cast<const QuantizedProduct&>(product);
    const Table table(p.table);
    void (*unpack)(const uint32_t*, const Table&, int, U32*) = nullptr;
    WithPacking(p.packing, [&](auto packed) { unpack = Unpack<decltype(packed)>; });
    const bool is_split = GroupCursor::IsSplit(p);
    const int64_t end = block.k + block.depth, tiles = CeilDiv(block.rows, kTileRows);
    const GroupCursor start = GroupCursor::At(p, block.k);
    alignas(kCacheLine) Strip strip;
    strip.has_offsets = p.zero_point || p.offset.values.data;

    for (int64_t column = 0; column < block.columns; column += kColumns) {
      const int64_t n = block.column + column;
      Outputs outputs[kWidth];
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        const int64_t first = n + v * kFloatLanes;
        outputs[v] = {PanelOf(p, block.matrix, first), first % kPanel};
      }
      GroupReader<kWidth> scales(p, p.scale, outputs), offsets(p, p.offset, outputs);
      const auto read = [&](int half, int64_t group) BFC_INLINE_LAMBDA {
        scales.Read(group, strip.scales[half]);
        if (p.offset.values.data) offsets.Read(group, strip.offsets[half]);
        for (int v = 0; strip.has_offsets && v < kWidth; ++v) {
          F32 &scale = strip.scales[half][v], &offset = strip.offsets[half][v];
          offset = p.zero_point ? -scales.ZeroPoints(group, v) * scale
                                : Madd(scale, Splat(p.value_bias), offset);
        }
      };
      GroupCursor at = start;
      const auto* x = static_cast<const RoundedRun*>(prepared);
      for (int64_t k = block.k; k < end; k += kRunDepth, x += block.rows) {
        const int blocks = CeilDiv(Min(kRunDepth, end - k), kBlock);
        const ScaleEach each = is_split                     ? ScaleEach::kHalf
                               : at.left >= blocks * kBlock ? ScaleEach::kRun
                                                            : ScaleEach::kBlock;
        strip.halves = 2 * blocks;
        for (int half = 0; half < strip.halves; ++half) {
          if (half % 2 == 0 || is_split) read(half, half % 2 ? at.Last(p.scale_groups) : at.group);
          if (half % 2) at.Next();
        }
        for (int v = 0; v < kWidth; ++v) {
          unpack(WordsAt(p, outputs[v].panel, k) + outputs[v].lane, table, blocks,
                 &strip.codes[0][v]);
        }
        // After its last strip, a thread usually goes on to the next columns.
        const bool turns = k + kRunDepth >= end;
        const int64_t next = turns ? block.k : k + kRunDepth;
        Upcoming upcoming = CodeLines(p, block.matrix, turns ? n + kColumns : n, kPanels, next,
                                      Min(kRunDepth, end - next));
        for (int i = 0; turns && i < kColumns; i += kPanel) {
          PrefetchScales(p, PanelOf(p, block.matrix, n + kColumns + i), next, kRunDepth);
        }
        const int share =
            CeilDiv(upcoming.bytes / kCacheLine, tiles * (is_split ? 2 * blocks : blocks));
        ForRowTiles<kTileRows>(0, block.rows, [&](int row, auto rows) {
          const auto multiply = each == ScaleEach::kHalf  ? Multiply<rows, ScaleEach::kHalf>
                                : each == ScaleEach::kRun ? Multiply<rows, ScaleEach::kRun>
                                                          : Multiply<rows, ScaleEach::kBlock>;
          multiply(x + row, strip, RowsOf<float>(sums).From(row, column), upcoming, share);
        });
      }
    }
  }
};

}  // namespace bfc::cpu::BFC_ISA
