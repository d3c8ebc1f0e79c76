// The frame of every product. A block streams a strip of the weights through shared memory, some
// stages ahead of the arithmetic, so the bytes in flight cost no registers.

#pragma once

#include "cuda/engines.h"
#include "cuda/epilogues.h"
#include "cuda/reduce.h"

namespace bfc::cuda {

BFC_DEVICE int64_t MatrixOf(const Product& p, int64_t group) {
  if (!p.index) return group;
  const int64_t index = p.index[group];
  return Max(0, Min(index < 0 ? index + p.stack : index, p.stack - 1));
}

template <class Engine, class Problem>
struct ProductKernel {
  using Layout = typename Engine::Layout;
  using Sum = typename Engine::Sum;
  static constexpr int kRows = Layout::kRows, kColumns = Layout::kColumns, kDepth = Layout::kDepth;
  // All stages but one are in flight: 48 to 64 KB on a multiprocessor that holds two blocks.
  static constexpr int kResidentBlocks = 2, kStages = sizeof(Layout) < 16 << 10 ? 4 : 3;
  // Sums leave their registers after this many steps. Two levels keep long ones accurate.
  static constexpr int kStepsPerCollection = 32;
  static_assert(kRows * kDepth <= 8 * kThreads, "a thread fetches at most 8 values of x");

  struct Shared {
    Layout weights[kStages];
    typename Engine::X x[2];
    Sum sums[Layout::kDepthWarps][kRows][kColumns];
  };

  Problem p;
  SplitSums<Sum, EpilogueOf<Problem>> sums;
  int64_t row_tiles, column_tiles;
  int steps;  // for each block

  BFC_DEVICE void operator()(int64_t block, Shared& shared) const {
    // Blocks that read the same weights are neighbours, and so meet in the L2 cache.
    const auto take = [&](int64_t count) {
      const int64_t rest = block / count, taken = block - rest * count;
      block = rest;
      return taken;
    };
    const int64_t row = take(row_tiles) * kRows, column = take(column_tiles) * kColumns;
    const int64_t split = take(sums.splits), group = block;
    const int rows = Filled(p.rows - row, kRows);
    Multiply(group, row, rows, column, split * steps * kDepth, shared);
    __syncthreads();
    BFC_ROLLED for (int i = threadIdx.x; i < rows * kColumns; i += kThreads) {
      const int r = i / kColumns, c = i % kColumns;
      if (column + c >= p.columns) break;
      Sum total = 0;
      BFC_UNROLL for (const auto& part : shared.sums) total += part[r][c];
      sums.Put(split, (group * p.rows + row + r) * p.columns + column + c, total);
    }
  }

  // Fills shared.sums.
  BFC_DEVICE void Multiply(int64_t group, int64_t row, int rows, int64_t column, int64_t start,
                           Shared& shared) const {
    const unsigned thread = threadIdx.x, warp = thread / 32, set = thread % 32 / 4;
    const unsigned depth_warp = warp / Layout::kColumnWarps;
    const int my_column =
        warp % Layout::kColumnWarps * 32 + set * (Layout::kColumnStride == 1 ? 4 : 1);
    const int my_k = (depth_warp * Layout::kPatches * 4 + thread % 4) * Layout::kRun;
    const int x_row = thread * 8 / kDepth, x_k = thread * 8 % kDepth;
    int64_t x_at = (group % p.x_groups * p.rows + row + x_row) * p.depth + start + x_k;
    int64_t x_left = x_row < rows ? p.depth - start - x_k : 0;
    const int64_t matrix = MatrixOf(p, group);
    const int count = Max(1, Filled(CeilDiv(p.depth - start, kDepth), steps));

    Engine engine;
    // Each turn starts the weights of a later step, and stages the x of the next. The first turns
    // only fill the pipeline.
    BFC_ROLLED for (int step = 1 - kStages; step < count; ++step) {
      if (step >= 0) {
        AwaitBatches<kStages - 2>();
        __syncthreads();  // this step's operands have arrived, and the last step's are free
      }
      const bool stages_x = step >= -1 && step + 1 < count && x_row < kRows;
      typename Engine::Fetched fetched = {};
      if (stages_x) {
        fetched = Engine::Fetch(p, x_at, Filled(x_left, 8));
        x_at += kDepth, x_left -= kDepth;
      }
      if (const unsigned later = step + kStages - 1; later < static_cast<unsigned>(count)) {
        shared.weights[later % kStages].Copy(p, matrix, column, start + int64_t{later} * kDepth);
      }
      CloseBatch();
      if (step >= 0) {
        const unsigned now = step;
        BFC_UNROLL_BY(kRows == 1 ? Layout::kPatches : 1)  // many rows have no registers to spare
        for (int patch = 0; patch < Layout::kPatches; ++patch) {
          engine.Add(p, shared.weights[now % kStages], shared.x[now % 2], my_column,
                     my_k + patch * 4 * Layout::kRun, rows);
        }
      }
      if (stages_x) Engine::Stage(p, fetched, shared.x[(step + 1) & 1], x_row, x_k);
      if (step >= 0 && (step + 1 == count || (step + 1) % kStepsPerCollection == 0)) {
        engine.Collect(rows, [&](int r, int c, Sum sum) {
          Sum& total = shared.sums[depth_warp][r][my_column + c * Layout::kColumnStride];
          total = step < kStepsPerCollection ? sum : total + sum;
        });
        engine = Engine();
      }
    }
  }
};

template <class Engine, class Problem>
void RunProduct(const Problem& p, const Device& device) {
  using Kernel = ProductKernel<Engine, Problem>;
  const int64_t row_tiles = CeilDiv(p.rows, Kernel::kRows);
  const int64_t column_tiles = CeilDiv(p.columns, Kernel::kColumns);
  const int64_t tiles = p.groups * row_tiles * column_tiles;
  if (tiles == 0) return;
  // K is split until one wave of blocks fills the chip, as long as each block fills its pipeline.
  const int64_t steps = CeilDiv(p.depth, Kernel::kDepth);
  const int64_t wanted =
      Min(Kernel::kResidentBlocks * device.multiprocessors / tiles, steps / Kernel::kStages);
  const auto sums =
      decltype(Kernel::sums)::Plan(device, {p}, p.groups * p.rows * p.columns, wanted);
  const int share = CeilDiv(steps, sums.splits);
  Launch(device, Kernel{p, sums, row_tiles, column_tiles, share}, tiles * sums.splits);
  Complete(device, sums);
}

// A thread for each element of the result, for matrices that would leave a tile nearly empty.
template <class Sum, class Problem>
struct TinyKernel {
  static constexpr int kResidentBlocks = 4;
  struct Shared {};
  EpilogueOf<Problem> finish;

  BFC_DEVICE void operator()(int64_t block, Shared&) const {
    const Product& p = finish.p;
    const int64_t index = block * kThreads + threadIdx.x, line = index / p.columns;
    const int64_t column = index - line * p.columns, group = line / p.rows;
    if (group >= p.groups) return;
    const int64_t x = (group % p.x_groups * p.rows + line - group * p.rows) * p.depth;
    const int64_t w =
        MatrixOf(p, group) * p.depth * p.columns + column * (p.transpose_w ? p.depth : 1);
    const int64_t stride = p.transpose_w ? 1 : p.columns;
    Sum sum = 0;
    for (int64_t k = 0; k < p.depth; ++k) {
      if constexpr (std::is_integral_v<Sum>) {
        sum += static_cast<const int8_t*>(p.x.data)[x + k] *
               static_cast<const int8_t*>(p.w.data)[w + k * stride];
      } else {
        sum = fma(Element<Sum>(p.x, x + k), Element<Sum>(p.w, w + k * stride), sum);
      }
    }
    finish(index, sum);
  }
};

inline bool IsTiny(const Product& p) { return p.depth <= 16 || (p.depth <= 64 && p.columns <= 32); }

template <class Sum, class Problem>
void RunTiny(const Problem& p, const Device& device) {
  Launch(device, TinyKernel<Sum, Problem>{{p}}, CeilDiv(p.groups * p.rows * p.columns, kThreads));
}

}  // namespace bfc::cuda
