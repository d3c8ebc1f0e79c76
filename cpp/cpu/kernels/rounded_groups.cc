// Products of quantized weights with rows of x that are rounded to int8 with one step for each of
// the weights' groups. A tile's sums stay in int32 to the end of a group, or of a strip, so the
// multipliers do nothing but dot products.
//
// A piece is the part of one group that lies in one strip.

#include "cpu/kernels/runs_of_x.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kTileRows = kIntTiles.outer.rows, kWidth = kStripWidth<IntKind>;
constexpr int kColumns = kStripColumns<IntKind>, kPanels = kColumns / kPanel;
constexpr int kPerPanel = kPanel / kFloatLanes;
constexpr int kStripDepth = kPackedSteps<IntKind> * IntKind::kDepth;
constexpr int kMostPieces = kStripDepth / (2 * kBlock) + 1;
static_assert(kColumns % kPanel == 0 && kStripDepth % kBlock == 0);

// Codes of 8 bits can be multiplied where they lie. But VNNI needs their top bits flipped, and with
// more rows than this it pays to do that once, in a copy.
constexpr int kMostRowsInPlace = kNibbleSumBits == 32 && kUnsignedOffset ? 48 : kMaxBlockRows;

constexpr int kRowsAhead = 2;  // of x, while it is rounded

// What a piece needs of one row of x, beside its codes.
struct RowPiece {
  float step;
  uint32_t start;  // for the sums: it cancels the excess
  float sum;       // of the values, for offsets to multiply
};

// The prepared x: the rows' codes, and after them the pieces, as [piece][row].
RowPiece* PiecesOf(const Block& block, const void* x) {
  auto* words = static_cast<uint32_t*>(const_cast<void*>(x));
  return reinterpret_cast<RowPiece*>(words + kParts<IntKind> * Plane<IntKind>(block));
}

// Calls `visit(k, count, group)` for each piece of the strip that starts at `first`.
template <class Visit>
BFC_INLINE void ForPieces(const QuantizedProduct& p, const Block& block, int64_t first,
                          Visit visit) {
  const int64_t end = Min(first + kStripDepth, block.k + block.depth);
  for (int64_t k = first, group = k < p.group_size ? 0 : k / p.group_size; k < end; ++group) {
    const int64_t stop = Min(end, (group + 1) * p.group_size);
    visit(k, stop - k, group);
    k = stop;
  }
}

// Rounds `count` values of x from `offset` on. Zeros fill the last block of `codes`.
// It fetches the values `lead` further on, which would otherwise stall the search for their
// largest.
RowPiece Round(Input x, int64_t offset, int64_t count, int64_t lead, int32_t largest,
               int8_t* codes) {
  const float inverse = InverseStep(Splat(largest))[0], step = StepFor(Splat(largest))[0];
  if (count % kBlock) __builtin_memset(codes + count / kBlock * kBlock, 0, kBlock);
  U32 totals = {};
  WithElements<float>(x, [&](auto* values) BFC_INLINE_LAMBDA {
    ForVectors<float>(count, [&, from = values + offset](int64_t i, auto lanes) BFC_INLINE_LAMBDA {
      Prefetch<kLargeL2>(Address(from + i) + lead * sizeof *from);
      const U32 rounded = CodesOf(lanes.template Get<float>(from + i), inverse);
      Store(codes + i, LowBytes(rounded));
      totals += rounded;
    });
  });
  const uint32_t total = SumLanes(totals);
  // With an instruction for dot products, the excess follows from the total.
  const uint32_t excess =
      kNibbleSumBits == 32 ? total * kUnsignedOffset : Excess(codes, RoundUp(count, kBlock));
  return {step, -excess, static_cast<int32_t>(total) * step};
}

void Prepare(const Product& product, const Block& block, void* x) {
  const auto& p = static_cast<const QuantizedProduct&>(product);
  const Rows<uint32_t> words = {static_cast<uint32_t*>(x), PreparedStride<IntKind>(block)};
  LargestOfGroups largest{p};
  for (int64_t row = 0, at = XOffset(p, block) - block.k; row < block.rows; ++row, at += p.depth) {
    RowPiece* piece = PiecesOf(block, x) + row;
    for (int64_t first = block.k; first < block.k + block.depth; first += kStripDepth) {
      ForPieces(p, block, first, [&](int64_t k, int64_t count, int64_t) {
        int8_t* const codes = reinterpret_cast<int8_t*>(words[row]) + (k - block.k);
        *piece = Round(p.x, at + k, count, kRowsAhead * p.depth, largest.At(at, k), codes);
        piece += block.rows;
      });
    }
    SplitX<IntKind>(words[row], CeilDiv(block.depth, kBlock) * kBlockSteps, Plane<IntKind>(block));
  }
}

struct Strip {
  const uint32_t* panels[kPanels];  // a word for each step and output
  int pieces, blocks[kMostPieces];
  bool has_offsets;  // Zero points count as offsets.
  F32 scales[kMostPieces][kWidth], offsets[kMostPieces][kWidth];
};

// Rewrites one panel's codes as what IntMadd takes.
template <class Packed>
void Unpack(const uint32_t* from, const Table& table, int blocks, uint32_t* to) {
  for (; blocks > 0; --blocks, from += Packed::kWords * kPanel, to += kBlockSteps * kPanel) {
    BFC_UNROLL for (int lane = 0; lane < kPanel; lane += kFloatLanes) {
      const auto words = [=](int word) { return Load<uint32_t>(from + word * kPanel + lane); };
      ForSteps<0, kBlockSteps>([&](auto step) BFC_INLINE_LAMBDA {
        Store(to + step * kPanel + lane, IntWeights(Packed::template Values<step>(words, table)));
      });
    }
  }
}

// Where a tile of rows finds its x and its sums so far, and where it puts the new sums.
struct RowsOfTile {
  Rows<const uint32_t> x;
  int64_t plane;
  Rows<const RowPiece> pieces;
  Rows<const float> from;
  Rows<float> to;

  BFC_INLINE RowsOfTile From(int row) const {
    return {x.From(row, 0), plane, pieces.From(0, row), from.From(row, 0), to.From(row, 0)};
  }
};

// to = from + x . strip. For each block it also fetches `share` lines of each of the next strip's
// panels, so that memory works at an even pace.
template <int kRows, bool kInPlace>
__attribute__((noinline)) void Multiply(const RowsOfTile& all, int row, const Strip& strip,
                                        Upcoming& next, int share) {
  // Passed by value, it would be copied through memory, and wait for the last tile's stores.
  RowsOfTile rows = all.From(row);
  uintptr_t ahead = next.address + next.offset;
  const uintptr_t end = next.address + next.bytes, stride = next.stride;
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int i = 0; i < kPanels; ++i) Prefetch(Address(rows.to[r] + i * kPanel));
  }
  for (int64_t piece = 0, step = 0; piece < strip.pieces; ++piece) {
    const RowPiece* const of_rows = rows.pieces[piece];
    U32 sums[kRows][kWidth];
    Fill(sums, [&](int r, int) { return Splat(of_rows[r].start); });
    for (int blocks = strip.blocks[piece]; blocks > 0; --blocks, step += kBlockSteps) {
      for (int line = 0; line < share && ahead < end; ++line, ahead += kCacheLine) {
        BFC_UNROLL for (int i = 0; i < kPanels; ++i) Prefetch<kLargeL2>(ahead + i * stride);
      }
      BFC_UNROLL for (int i = 0; i < kBlockSteps; ++i) {
        const auto codes = [&](int v) BFC_INLINE_LAMBDA {
          const uint32_t* const panel = strip.panels[v / kPerPanel] + v % kPerPanel * kFloatLanes;
          const U32 words = Load<uint32_t>(panel + (step + i) * kPanel);
          return kInPlace ? IntWeights(words) : words;
        };
        MultiplyTile<IntKind>(
            [&](int r) { return SplatX<IntKind>(rows.x[r] + step + i, rows.plane); }, codes, sums);
      }
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        const F32 dot = __builtin_convertvector(I32(sums[r][v]), F32) * of_rows[r].step;
        Store(rows.to[r] + v * kFloatLanes,
              Madd(dot, strip.scales[piece][v], Load<float>(rows.from[r] + v * kFloatLanes)));
      }
    }
    for (int r = 0; strip.has_offsets && r < kRows; ++r) {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        float* const to = rows.to[r] + v * kFloatLanes;
        Store(to, Madd(strip.offsets[piece][v], Splat(of_rows[r].sum), Load<float>(to)));
      }
    }
    rows.from = {rows.to.data, rows.to.stride};
  }
  next.offset = ahead - next.address;
}

// Reads the scales and offsets of a tile of columns, strip after strip.
class ScaleReader {
 public:
  BFC_INLINE ScaleReader(const QuantizedProduct& p, const Outputs (&outputs)[kWidth])
      : p_(p), scales_(p, p.scale, outputs), offsets_(p, p.offset, outputs) {}

  BFC_INLINE void Read(const Block& block, int64_t first, Strip& strip) {
    strip.pieces = 0, strip.has_offsets = p_.zero_point || p_.offset.values.data;
    ForPieces(p_, block, first, [&](int64_t, int64_t count, int64_t group) BFC_INLINE_LAMBDA {
      const int piece = strip.pieces++;
      strip.blocks[piece] = CeilDiv(count, kBlock);
      scales_.Read(group, strip.scales[piece]);
      if (p_.offset.values.data) offsets_.Read(group, strip.offsets[piece]);
      for (int v = 0; strip.has_offsets && v < kWidth; ++v) {
        F32 &scale = strip.scales[piece][v], &offset = strip.offsets[piece][v];
        offset = p_.zero_point ? -scales_.ZeroPoints(group, v) * scale
                               : Madd(scale, Splat(p_.value_bias), offset);
      }
    });
  }

 private:
  const QuantizedProduct& p_;
  GroupReader<kWidth> scales_, offsets_;
};

void Accumulate(const Product& product, const Block& block, const void* x, Sums sums) {
  const auto& p = static_cast<const QuantizedProduct&>(product);
  const Table table(p.table);
  void (*unpack)(const uint32_t*, const Table&, int, uint32_t*) = nullptr;
  WithPacking(p.packing, [&](auto packed) { unpack = Unpack<decltype(packed)>; });
  const bool is_in_place = p.packing == kBytePacking && block.rows <= kMostRowsInPlace;
  const bool finishes = block.depth == p.depth;
  const bool is_plain = p.out.type == Type::kF32 && p.activation == Activation::kNone;
  const int64_t end = block.k + block.depth, tiles = CeilDiv(block.rows, kTileRows);
  // The spare line keeps the panels in different cache sets.
  alignas(kCacheLine) uint32_t unpacked[kPanels][(kPackedSteps<IntKind> + 1) * kPanel];
  alignas(kCacheLine) float bias[kColumns] = {}, zeros[kColumns] = {};
  Strip strip;

  for (int64_t column = 0; column < block.columns; column += kColumns) {
    const int64_t n = block.column + column, count = Min(kColumns, block.columns - column);
    const int64_t out = OutOffset(p, block) + column;
    Outputs outputs[kWidth];
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      outputs[v] = {PanelOf(p, block.matrix, n + v * kFloatLanes), v % kPerPanel * kFloatLanes};
    }
    ScaleReader scales(p, outputs);
    // A block that we finish starts from its bias, and if it can, is summed where its results go.
    const bool is_direct = finishes && is_plain && count == kColumns;
    const Rows<float> to = is_direct ? Rows<float>{static_cast<float*>(p.out.data) + out, p.columns}
                                     : RowsOf<float>(sums).From(0, finishes ? 0 : column);
    RowsOfTile rows = {PreparedRows<IntKind>(block, x),
                       Plane<IntKind>(block),
                       {PiecesOf(block, x), block.rows},
                       {to.data, to.stride},
                       to};
    if (finishes) LoadBias(p, n, count, bias), rows.from = {bias, 0};

    for (int64_t k = block.k; k < end; k += kStripDepth) {
      const int blocks = CeilDiv(Min(kStripDepth, end - k), kBlock);
      scales.Read(block, k, strip);
      for (int i = 0; i < kPanels; ++i) {
        const uint32_t* const stored = WordsAt(p, outputs[i * kPerPanel].panel, k);
        if (!is_in_place) unpack(stored, table, blocks, unpacked[i]);
        strip.panels[i] = is_in_place ? stored : unpacked[i];
      }
      // After its last strip, a thread usually goes on to the next columns.
      const bool turns = k + kStripDepth >= end;
      const int64_t next = turns ? block.k : k + kStripDepth;
      Upcoming upcoming = CodeLines(p, block.matrix, turns ? n + kColumns : n, kPanels, next,
                                    Min(kStripDepth, end - next));
      for (int i = 0; turns && i < kColumns; i += kPanel) {
        PrefetchScales(p, PanelOf(p, block.matrix, n + kColumns + i), next, kStripDepth);
      }
      const int share = CeilDiv(upcoming.bytes / kCacheLine, tiles * blocks);
      ForRowTiles<kTileRows>(0, block.rows, [&](int row, auto height) {
        const auto multiply = is_in_place ? Multiply<height, true> : Multiply<height, false>;
        multiply(rows, row, strip, upcoming, share);
        for (int r = row; turns && finishes && !is_direct && r < row + height; ++r) {
          StoreResults(p, to[r], zeros, count, out + r * p.columns);
        }
      });
      rows.x.data += kPackedSteps<IntKind>;
      rows.pieces = rows.pieces.From(strip.pieces, 0);
      rows.from = {to.data, to.stride};
    }
  }
}

}  // namespace

ProductKernel RoundedGroupsKernel() {
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(float);
  kernel.column_step = kColumns, kernel.depth_step = kBlock;
  kernel.reach = Reach::kAny;
  kernel.finishes_whole = true;
  kernel.prepare = Prepare, kernel.accumulate = Accumulate;
  kernel.add = AddSums<float>, kernel.finish = FinishFloats<float>;
  return kernel;
}

}  // namespace bfc::cpu::BFC_ISA
