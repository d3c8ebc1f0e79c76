// Multiplies arrays where they lie in cache. Entries of x are broadcast, so any layout will do. A
// strip of w is read in place if it has rows and few tiles use it, and is otherwise copied first.
// The sums go from registers to the result, so there is no buffer to clear or to finish.

#include "strided_product.h"

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kCount = kLanes<float>;
constexpr int kRows = kFloatTiles.outer.rows, kWidth = kFloatTiles.outer.width;
// One row has no other sums to hide the latency of its own, so its tile is wider.
constexpr int kLoneWidth = Min(kStridedPanel / kCount, 8);

constexpr int64_t kBytes = sizeof(float), kCachedWeights = 16 << 10;
constexpr int kShallow = 8;       // So few steps take less time than to set up a tile.
constexpr int kFetchingRows = 3;  // A lower tile has no time to spare.

// What one tile multiplies. The last vector of each row has `last` columns.
struct Operands {
  const float* x;
  int64_t x_row_stride, x_step;
  Rows<const float> w, addend;
  Rows<float> out;
  int64_t depth, last;
  // The weights that are multiplied next. Each of the first tiles asks for one line at each step.
  struct {
    uintptr_t address;
    int64_t step, per_tile, tiles;
  } ahead;
};

template <int kTileRows, int kTileWidth>
__attribute__((noinline)) void MultiplyTiles(Operands& given, int64_t first, int64_t end) {
  const Operands o = given;
  for (int64_t row = first; row < end; row += kTileRows) {
    const float* x[kTileRows];
    BFC_UNROLL for (int r = 0; r < kTileRows; ++r) x[r] = o.x + (row + r) * o.x_row_stride;
    F32 tile[kTileRows][kTileWidth];
    Clear(tile);
    const float* w = o.w.data;
    int64_t at = 0;
    const bool fetches = kTileRows >= kFetchingRows && given.ahead.tiles-- > 0;
    uintptr_t ahead = fetches ? given.ahead.address : Address(w);
    const int64_t ahead_step = fetches ? o.ahead.step : 0;
    given.ahead.address += o.ahead.per_tile;
    _Pragma("GCC unroll 2") for (int64_t k = o.depth; k > 0; --k) {
      MultiplyTile<FloatKind<float>>([&](int r) { return Splat(x[r][at]); },
                                     [&](int v) { return Load<float>(w + v * kCount); }, tile);
      w += o.w.stride, at += o.x_step;
      if (kTileRows >= kFetchingRows) Prefetch<true>(ahead), ahead += ahead_step;
    }
    const auto finish = [&](int v, auto lanes) BFC_INLINE_LAMBDA {
      BFC_UNROLL for (int r = 0; r < kTileRows; ++r) {
        F32 sums = tile[r][v];
        if (o.addend.data) sums += lanes.template Get<float>(o.addend[row + r] + v * kCount);
        lanes.Put(o.out[row + r] + v * kCount, sums);
      }
    };
    BFC_UNROLL for (int v = 0; v < kTileWidth - 1; ++v) finish(v, Whole{});
    o.last == kCount ? finish(kTileWidth - 1, Whole{}) : finish(kTileWidth - 1, Part{o.last});
  }
}

void MultiplyStrip(Operands& o, int64_t rows, int64_t vectors) {
  WithConstant<kWidth>(vectors, [&](auto width) {
    // The last tiles are evened out, since one of one or two rows would leave the FMA pipes idle.
    const int64_t whole = rows % kRows ? Max(rows / kRows - 1, 0) * kRows : rows;
    if (whole) MultiplyTiles<kRows, width>(o, 0, whole);
    ForRowTiles<kRows>(whole, rows, [&](int row, auto count) {
      MultiplyTiles<count, width>(o, row, row + count);
    });
  });
}

// Copies `depth` by `columns` entries to rows of whole vectors.
void Copy(const float* from, int64_t step, int64_t column_stride, int64_t depth, int64_t columns,
          Rows<float> to) {
  if (column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      ForVectors<float>(columns, [&](int64_t i, auto lanes) {
        Store(to[k] + i, lanes.template Get<float>(from + k * step + i));
      });
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kCount) {
    // Lanes past the last column repeat it. Their sums are never stored.
    const float* runs[kCount];
    for (int i = 0; i < kCount; ++i) runs[i] = from + Min(column + i, columns - 1) * column_stride;
    if (step != 1) {
      for (int64_t k = 0; k < depth; ++k) {
        for (int i = 0; i < kCount; ++i) to[k][column + i] = runs[i][k * step];
      }
      continue;
    }
    const auto turn = [&](int64_t k, auto lanes) BFC_INLINE_LAMBDA {
      F32 square[kCount];
      BFC_UNROLL for (int i = 0; i < kCount; ++i) square[i] =
          lanes.template Get<float>(runs[i] + k);
      Transpose(square);
      BFC_UNROLL for (int i = 0; i < kCount; ++i) Store(to[k + i] + column, square[i]);
    };
    int64_t k = 0;
    for (; k + kCount <= depth; k += kCount) turn(k, Whole{});
    if (k < depth) turn(k, Part{(depth - k) & (kCount - 1)});
  }
}

BFC_INLINE float* At(const Matrices& m, const int64_t (&group)[2], int64_t row, int64_t column) {
  return m.data + group[0] * m.group_strides[0] + group[1] * m.group_strides[1] +
         row * m.row_stride + column * m.column_stride;
}

// With few vectors there are too few sums to hide their latency, so each is cut into several runs.
constexpr int RunsFor(int vectors) { return vectors <= 2 ? 4 : vectors <= 4 ? 2 : 1; }

// Takes the rows one at a time, by one strip of weights, which is read in place.
template <int kVectors, int kRuns>
__attribute__((noinline)) void MultiplyRow(const StridedProduct& p, const int64_t (&group)[2],
                                           const StridedBlock& part) {
  const float *x = At(p.x, group, part.row, 0), *w = At(p.w, group, 0, part.column);
  const float* addend = p.addend.data ? At(p.addend, group, part.row, part.column) : nullptr;
  float* out = At(p.out, group, part.row, part.column);
  // The part has several groups or several rows, but not both.
  const auto stride = [&](const Matrices& m) {
    return part.rows > 1 ? m.row_stride : m.group_strides[1];
  };
  const int64_t x_next = stride(p.x), w_next = part.rows > 1 ? 0 : stride(p.w);
  const int64_t out_next = stride(p.out), addend_next = addend ? stride(p.addend) : 0;
  const int64_t depth = p.depth, x_step = p.x.column_stride, w_step = p.w.row_stride;
  const auto multiply = [&](auto last) BFC_INLINE_LAMBDA {
    const auto load = [&](const float* from, int v) BFC_INLINE_LAMBDA {
      from += v * kCount;
      return v + 1 < kVectors ? Load<float>(from) : last.template Get<float>(from);
    };
    for (int64_t count = part.groups * part.rows; count > 0; --count) {
      F32 sums[kVectors];
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = addend ? load(addend, v) : F32{};
      for (int64_t k = 0; k < depth;) {
        F32 runs[kRuns][kVectors];
        Clear(runs);
        const auto add = [&](int run, int64_t at) BFC_INLINE_LAMBDA {
          const F32 factor = Splat(x[at * x_step]);
          BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
            runs[run][v] = Madd(load(w + at * w_step, v), factor, runs[run][v]);
          }
        };
        const int64_t end = Min(k + kStridedDepth, depth);
        for (; k + kRuns <= end; k += kRuns) {
          BFC_UNROLL for (int run = 0; run < kRuns; ++run) add(run, k + run);
        }
        for (; k < end; ++k) add(0, k);
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          BFC_UNROLL for (int run = 1; run < kRuns; ++run) runs[0][v] += runs[run][v];
          sums[v] += runs[0][v];
        }
      }
      BFC_UNROLL for (int v = 0; v + 1 < kVectors; ++v) Store(out + v * kCount, sums[v]);
      last.Put(out + (kVectors - 1) * kCount, sums[kVectors - 1]);
      x += x_next, w += w_next, out += out_next, addend += addend_next;
    }
  };
  part.columns % kCount ? multiply(Part{part.columns % kCount}) : multiply(Whole{});
}

void MultiplyRows(const StridedProduct& p, const StridedBlock& block, int64_t (&group)[2]) {
  constexpr int64_t kStrip = kLoneWidth * kCount;
  const int64_t end = block.column + block.columns;
  for (int64_t left = block.groups, count; left > 0; left -= count) {
    count = block.columns <= kStrip ? Min(left, p.groups[1] - group[1]) : 1;
    StridedBlock part = block;
    part.groups = count, part.rows = count > 1 ? 1 : block.rows;
    for (; part.row < block.row + block.rows; part.row += part.rows) {
      for (part.column = block.column; part.column < end; part.column += kStrip) {
        part.columns = Min(kStrip, end - part.column);
        WithConstant<kLoneWidth>(CeilDiv(part.columns, kCount), [&](auto vectors) {
          // The strips of a wider product depend on the threads, and the bits of a sum must not.
          if (p.columns > kStridedPanel) return MultiplyRow<vectors, 1>(p, group, part);
          MultiplyRow<vectors, RunsFor(vectors)>(p, group, part);
        });
      }
    }
    if ((group[1] += count) == p.groups[1]) group[1] = 0, ++group[0];
  }
}

}  // namespace

void MultiplyStrided(const StridedProduct& p, const StridedBlock& block, float* scratch) {
  int64_t group[2] = {};
  if (block.group) group[0] = block.group / p.groups[1], group[1] = block.group % p.groups[1];
  const bool has_rows = p.w.column_stride == 1;
  const bool is_tiny = p.columns < kCount && p.depth <= kShallow;
  if (has_rows && (p.rows == 1 || is_tiny)) return MultiplyRows(p, block, group);
  // The passes over the depth follow from its size alone, and so do the bits of each sum.
  const int64_t pass = p.depth <= kStridedDepth
                           ? p.depth
                           : RoundUp(CeilDiv(p.depth, CeilDiv(p.depth, kStridedDepth)), 16);
  const bool reads_in_place =
      has_rows && (block.rows <= 2 * kRows || p.w.row_stride <= kStridedPanel);
  // Down a column of x, each step would be in another line, and soon another page.
  const bool copies_x = p.x.row_stride == 1 && p.x.column_stride > 2 * kStridedPanel && pass > 32 &&
                        block.rows > kRows && block.columns > kStridedPanel;
  const bool fetches = block.groups * p.depth * block.columns > kCachedWeights;
  const int64_t end = block.column + block.columns;
  for (int64_t left = block.groups; left > 0; --left) {
    for (int64_t k = 0; k < p.depth; k += pass) {
      Operands o;
      o.depth = Min(pass, p.depth - k);
      o.x = At(p.x, group, block.row, k);
      o.x_row_stride = p.x.row_stride, o.x_step = p.x.column_stride;
      if (copies_x) {
        // An odd number of lines in a row spreads the rows over the cache's sets.
        const Rows<float> x = {scratch + kStridedDepth * kStridedPanel,
                               RoundUp(block.rows, 16) | 16};
        Copy(o.x, o.x_step, 1, o.depth, block.rows, x);
        o.x = x.data, o.x_step = x.stride;
      }
      for (int64_t column = block.column, count; column < end; column += count) {
        count = Min(kWidth * kCount, end - column);
        const int64_t vectors = CeilDiv(count, kCount);
        o.last = count - (vectors - 1) * kCount;
        o.w = {At(p.w, group, k, column), p.w.row_stride};
        if (!reads_in_place || o.last < kCount) {
          const Rows<float> strip = {scratch, vectors * kCount};
          Copy(o.w.data, p.w.row_stride, p.w.column_stride, o.depth, count, strip);
          o.w = {strip.data, strip.stride};
        }
        o.out = {At(p.out, group, block.row, column), p.out.row_stride};
        const Matrices& addend = k ? p.out : p.addend;
        o.addend = {addend.data ? At(addend, group, block.row, column) : nullptr,
                    addend.row_stride};
        o.ahead = {};
        if (fetches) {
          // After the last columns come the first, further down or in the next group.
          const bool wraps = column + count == end, is_last = k + pass >= p.depth;
          const float* next = At(p.w, group,
                                 wraps && !is_last ? k + pass
                                 : wraps           ? 0
                                                   : k,
                                 wraps ? block.column : column + count);
          o.ahead.address = Address(next) + (wraps && is_last) * p.w.group_strides[1] * kBytes;
          o.ahead.tiles = CeilDiv(kWidth * kCount * kBytes, kCacheLine);
          if (has_rows) {
            o.ahead.step = p.w.row_stride * kBytes, o.ahead.per_tile = kCacheLine;
          } else if (p.w.column_stride == p.depth && pass == p.depth) {
            o.ahead.step = kCacheLine, o.ahead.per_tile = kCacheLine * pass;
          } else {
            o.ahead.tiles = 0;
          }
        }
        MultiplyStrip(o, block.rows, vectors);
      }
    }
    if (++group[1] == p.groups[1]) group[1] = 0, ++group[0];
  }
}

}  // namespace bfc::cpu::BFC_ISA
