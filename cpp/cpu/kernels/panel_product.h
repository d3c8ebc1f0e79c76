// Products that stream quantized weights from memory. Each block of 32 codes is multiplied as it
// is, by every row of x, and its sums are scaled afterwards.
//
// A method holds one block of one tile of columns. Its `X` is a block of one row of x. Its
// `Multiply(x, add)` calls `add(half, sums)` with the sums of some rows at the end of each group:
// after half 1 of the block, and also after half 0 if the block is split between two groups. The
// sums lack only the weights' scales and offsets.

#pragma once

#include "cpu/kernels/runs_of_x.h"

namespace bfc::cpu::BFC_ISA {

// One block of the codes of a tile of columns, which spans one or more panels.
template <class PackedCodes, int kVectors>
struct TileCodes {
  using Packed = PackedCodes;
  static constexpr int kWidth = kVectors;
  static constexpr int kPerPanel = kPanel / kFloatLanes, kPanels = kWidth / kPerPanel;
  static_assert(kWidth % kPerPanel == 0);

  const uint32_t* panels[kPanels];
  const F32 (*zeros)[kWidth];  // the zero points of each half, or null
  const Table& table;
  bool is_split;

  // What `Codes` takes to read vector v, from the word `first` on.
  BFC_INLINE auto Words(int v, int first = 0) const {
    const uint32_t* words = panels[v / kPerPanel] + first * kPanel + v % kPerPanel * kFloatLanes;
    return [words](int word) BFC_INLINE_LAMBDA { return Load<uint32_t>(words + word * kPanel); };
  }
};

struct FloatBlock {
  float values[kBlock];
  float sum[2];  // of the values in the group that ends with each half, for shifts to multiply

  BFC_INLINE void Set(const QuantizedProduct& p, const float* from) {
    __builtin_memcpy(values, from, sizeof values);
    if (!p.offset.values.data && !p.zero_point) return;
    BFC_UNROLL for (int half = 0; half < 2; ++half) {
      F32 lanes = {};
      BFC_UNROLL for (int i = 0; i < kBlock / 2; i += kFloatLanes) {
        lanes += Load<float>(from + half * kBlock / 2 + i);
      }
      sum[half] = SumLanes(lanes);
    }
    if (!GroupCursor::IsSplit(p)) sum[1] += sum[0];
  }
};

template <class Packed, int kWidth>
struct FloatActivations {
  using Tile = TileCodes<Packed, kWidth>;
  using X = FloatBlock;

  const Tile& w;

  template <int kRows, class Add>
  BFC_INLINE void Multiply(const X* x, Add add) const {
    // With one row, a second set of sums keeps the multipliers from waiting on each other.
    constexpr int kSets = kRows * kWidth <= 2 ? 2 : 1;
    F32 sets[kSets][kRows][kWidth];
    const auto start = [&]() BFC_INLINE_LAMBDA { BFC_UNROLL for (auto& tile : sets) Clear(tile); };
    const auto finish = [&](int half) BFC_INLINE_LAMBDA {
      auto& tile = sets[0];
      if (kSets > 1) Fill(tile, [&](int r, int v) { return tile[r][v] + sets[kSets - 1][r][v]; });
      if (w.zeros) {
        Fill(tile, [&](int r, int v) {
          return Madd(w.zeros[half][v], Splat(-x[r].sum[half]), tile[r][v]);
        });
      }
      add(half, tile);
    };
    start();
    _Pragma("GCC unroll 1") for (int part = 0; part < kBlockSteps; part += Packed::kPeriod) {
      ForSteps<0, Packed::kPeriod>([&](auto step) BFC_INLINE_LAMBDA {
        if (step == 4 % Packed::kPeriod && part + step == 4 && w.is_split) finish(0), start();
        BFC_UNROLL for (int i = 0; i < 4; ++i) {
          const auto value = [&](int r) { return Splat(x[r].values[4 * (part + step) + i]); };
          const auto code = [&](int v) BFC_INLINE_LAMBDA {
            return Packed::template Float<step>(w.Words(v, part * Packed::kBits / 8), i, w.table);
          };
          MultiplyTile<FloatKind<float>>(value, code, sets[i % kSets]);
        }
      });
    }
    finish(1);
  }
};

// Lays x out as [block][row], which is the order of its use.
template <class X>
void PrepareBlocks(const Product& product, const Block& block, void* x) {
  static_assert(sizeof(X) <= (kBlock + kBlock / kPreparedShare) * sizeof(float));
  const auto& p = static_cast<const QuantizedProduct&>(product);
  LargestOfGroups groups{p};
  ForRunsOfX(p, block, [&](int64_t row, int64_t k, const float* values) {
    X* const to = static_cast<X*>(x) + k / kBlock * block.rows + row;
    const int64_t blocks = CeilDiv(Min(kRunDepth, block.depth - k), kBlock);
    if constexpr (std::is_same_v<X, FloatBlock>) {
      for (int i = 0; i < blocks; ++i) to[i * block.rows].Set(p, values + i * kBlock);
    } else {
      RoundedRun run;
      int32_t largest[kRunHalves];
      for (int half = 0; p.x_by_group && half < kRunHalves; ++half) {
        const int64_t at = Min(k + half * kHalfBlock, block.depth - 1);
        largest[half] = groups.At(XOffset(p, block) - block.k + row * p.depth, block.k + at);
      }
      run.Set(p, values, p.x_by_group ? largest : nullptr);
      for (int i = 0; i < blocks; ++i) to[i * block.rows].Set(p, run, i);
    }
  });
}

using Widener = void (*)(const uint32_t*, const Table&, uint32_t*);

// How to turn the codes into those that a kernel for `Packed` reads, if they are others.
template <class Packed>
BFC_INLINE Widener WidenerFor(const QuantizedProduct& p) {
  Widener widen = nullptr;
  if (std::is_same_v<Packed, ByteCodes> && p.packing != kBytePacking) {
    WithPacking(p.packing, [&](auto packed) { widen = WidenBlock<decltype(packed)>; });
  }
  return widen;
}

// What weights have beyond a scale for each block or more. A kernel for any but kAny takes one row
// of x, and weights in its method's own packing. The tests for extras would show in such a product.
enum class Extras { kNone, kOffsets, kSplitBlocks, kAny };

BFC_INLINE Extras ExtrasOf(const QuantizedProduct& p) {
  const bool has_offsets = p.offset.values.data, is_split = GroupCursor::IsSplit(p);
  if (p.zero_point || (has_offsets && is_split)) return Extras::kAny;
  return has_offsets ? Extras::kOffsets : is_split ? Extras::kSplitBlocks : Extras::kNone;
}

// The block is cut into runs of panels, and a tile takes one from each, so that streams are long.
template <class Method, int kRows, Extras kExtras>
void AccumulatePanels(const Product& product, const Block& block, const void* prepared, Sums sums) {
  using Tile = typename Method::Tile;
  using Packed = typename Tile::Packed;
  constexpr int kWidth = Tile::kWidth, kPerPanel = Tile::kPerPanel, kPanels = Tile::kPanels;
  constexpr bool kKnown = kExtras != Extras::kAny;
  // In each panel, to cover the latency of memory. There are half as many streams as usual.
  const int lines_ahead = L2Lead() ? 2 * L2Lead() / kCacheLine : 12;
  // A good prefetcher keeps up by itself once a tile reads enough lines at a time.
  constexpr bool kPrefetch = kWeakPrefetcher || kPanels * Packed::kBlockBytes <= 8 * kCacheLine;
  const auto& p = static_cast<const QuantizedProduct&>(product);
  const int64_t run = CeilDiv(block.columns, kPanels * kPanel) * kPanel, groups = p.scale_groups;
  const int rows = kKnown ? 1 : block.rows;
  const GroupCursor start = GroupCursor::At(p, block.k);
  const bool is_split = kKnown ? kExtras == Extras::kSplitBlocks : GroupCursor::IsSplit(p);
  const bool has_zeros = !kKnown && p.zero_point;
  const bool has_offsets = kKnown ? kExtras == Extras::kOffsets : p.offset.values.data != nullptr;
  const Widener widen = kKnown ? nullptr : WidenerFor<Packed>(p);
  const int words = widen ? p.bits : Packed::kWords;
  const Table table(p.table);
  const auto* const first_x = static_cast<const typename Method::X*>(prepared);
  const auto* const end_x = first_x + CeilDiv(block.depth, kBlock) * rows;

  for (int64_t column = 0; column < run; column += kPanel) {
    F32 totals[kMaxBlockRows][kWidth];
    F32 scales[2][kWidth] = {}, offsets[2][kWidth] = {}, zeros[2][kWidth] = {};
    for (int row = 0; row < rows; ++row) {
      BFC_UNROLL for (F32& total : totals[row]) total = F32{};
    }
    alignas(kCacheLine) uint32_t widened[kPanels][ByteCodes::kWords * kPanel];
    const uint32_t* stored[kPanels];
    Outputs outputs[kWidth];
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      // A narrow block leaves part of the tile over, which repeats a panel that is read anyway.
      const int64_t n = block.column + Min(column + v / kPerPanel * run, block.columns - 1);
      outputs[v] = {PanelOf(p, block.matrix, n), v % kPerPanel * kFloatLanes};
      stored[v / kPerPanel] = WordsAt(p, outputs[v].panel, block.k);
    }
    // So long a lead skips much of a small layer, unless the first lines are asked for at once.
    for (int line = 0; L2Lead() && column == 0 && line < lines_ahead; ++line) {
      BFC_UNROLL for (auto* first : stored) PrefetchWeights(Address(first) + line * kCacheLine);
    }
    GroupReader<kWidth> scale_reader(p, p.scale, outputs), offset_reader(p, p.offset, outputs);
    GroupCursor at = start;
    int64_t last_read = -1;
    for (const auto* x = first_x; x < end_x; x += rows, at.Next()) {
      const auto read = [&](int half, int64_t group) BFC_INLINE_LAMBDA {
        scale_reader.Read(group, scales[half]);
        if (has_offsets) {
          offset_reader.Read(group, offsets[half]);
          BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
            offsets[half][v] = Madd(scales[half][v], Splat(p.value_bias), offsets[half][v]);
          }
        }
        BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
          if (has_zeros) zeros[half][v] = scale_reader.ZeroPoints(group, v);
        }
      };
      if (is_split) read(0, at.group);
      if (kKnown || at.group != last_read) read(1, is_split ? at.Last(groups) : at.group);
      last_read = at.group;
      Tile codes = {{}, has_zeros ? zeros : nullptr, table, is_split};
      BFC_UNROLL for (int i = 0; i < kPanels; ++i) {
        BFC_UNROLL for (int line = 0; line < Packed::kWords; ++line) {
          if (kPrefetch) PrefetchWeights(Address(stored[i]) + (lines_ahead + line) * kCacheLine);
        }
        if (widen) widen(stored[i], table, widened[i]);
        codes.panels[i] = widen ? widened[i] : stored[i];
        stored[i] += words * kPanel;
      }
      Method method{codes};  // GCC would keep a const object in memory.
      ForRowTiles<kRows>(0, rows, [&](int row, auto count) BFC_INLINE_LAMBDA {
        constexpr int kCount = decltype(count)::value;
        // Or GCC would first copy the codes to the stack.
        if (!kKnown) asm volatile("" ::: "memory");
        const auto add = [&](int half, F32(&tile)[kCount][kWidth]) BFC_INLINE_LAMBDA {
          Fill(tile,
               [&](int r, int v) { return Madd(tile[r][v], scales[half][v], totals[row + r][v]); });
          if (has_offsets) {
            Fill(tile, [&](int r, int v) {
              return Madd(offsets[half][v], Splat(x[row + r].sum[half]), tile[r][v]);
            });
          }
          BFC_UNROLL for (int r = 0; r < kCount; ++r) {
            BFC_UNROLL for (int v = 0; v < kWidth; ++v) totals[row + r][v] = tile[r][v];
          }
        };
        method.template Multiply<kCount>(x + row, add);
      });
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
