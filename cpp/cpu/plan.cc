#include "cpu/plan.h"

#include "cpu/arithmetic.h"
#include "cpu/threads.h"

namespace bfc::cpu {
namespace {

// These keep the prepared x to a few megabytes, and any one running sum short enough to be
// accurate.
constexpr int64_t kMaxPrepared = 1 << 20;
constexpr int64_t kMaxDepth = 16 << 10;
// The depth is split until there are about this many blocks to share, each worth a thread's while.
constexpr int64_t kEnoughBlocks = 8;
constexpr int64_t kMinSliceBytes = 128 << 10;
// Work is brief if it would not pay for this many times the threads that it may have.
constexpr int kBrief = 16;

// The most columns in a block. Its sums and the part of x in use stay in a 512 KB L2 cache.
int64_t BlockColumns(const ProductKernel& kernel, int64_t rows) {
  int64_t sums = 48 << 10;
  if (kernel.reach == Reach::kWholeRows) {
    sums = 64 << 10;
  } else if (rows <= kFewRows) {
    sums = kernel.reach == Reach::kWide ? 16 << 10 : 3 << 10;
  }
  return Min(kMaxBlockColumns, sums / rows) / kernel.column_step * kernel.column_step;
}

// Slices give threads more to share, but each has sums of its own, and starts its streams of
// weights anew. So two slices are allowed if their sums are at most 1/24 the size of their weights,
// and each doubling of the slices divides that allowance by four.
bool SlicesPay(const Product& p, const ProductKernel& kernel, double weight_bytes, int64_t slices) {
  const double column_bytes = p.depth * weight_bytes / slices;
  const int64_t sum_bytes = BlockRows(p) * kernel.word_bytes;
  if (column_bytes * p.columns < kMinSliceBytes) return false;
  // Memory is slow to read in pieces of less than a page. Slicing [N, K] weights makes such pieces,
  // while slicing [K, N] weights spares a narrow layer from being cut into them by columns.
  if (kernel.reach == Reach::kAny && column_bytes < 4096) return false;
  if (kernel.reach == Reach::kWholeRows && slices == 2 && p.columns <= 1024) return true;
  return column_bytes >= 6 * slices * slices * sum_bytes;
}

Split SplitFor(const Product& p, const ProductKernel& kernel, double weight_bytes) {
  const int64_t rows = BlockRows(p);
  const int64_t blocks =
      p.groups * CeilDiv(p.rows, rows) *
      CeilDiv(p.columns, kernel.reach == Reach::kAny ? kernel.column_step : kMaxBlockColumns);
  int64_t slices = 1;
  if (blocks < kEnoughBlocks) {
    while (2 * slices * blocks <= kEnoughBlocks && SlicesPay(p, kernel, weight_bytes, 2 * slices)) {
      slices *= 2;
    }
    slices = Max(slices, Min(p.depth / kMaxDepth, 64));
  }
  const int64_t slice_depth = RoundUp(Max(CeilDiv(p.depth, slices), 1), kernel.depth_step);
  const int64_t most = Min(kMaxDepth, kMaxPrepared / rows);
  const int64_t passes =
      CeilDiv(slice_depth, kernel.short_depth ? Min(kernel.short_depth, most) : most);
  return {rows, Max(CeilDiv(p.depth, slice_depth), 1), slice_depth,
          RoundUp(CeilDiv(slice_depth, passes), kernel.depth_step)};
}

// The width of a task. `others` counts the tasks that share one range of columns.
int64_t TaskColumns(const Product& p, const ProductKernel& kernel, int64_t max_columns,
                    int64_t others, int threads) {
  // Whether tasks of one size would keep the threads busy for 15/16 of the time.
  const auto even = [=](int64_t parts) {
    return 16 * others * parts >= 15 * RoundUp(others * parts, threads);
  };
  if (kernel.reach == Reach::kAny) {
    // Narrow tasks cost little, because a thread joins up the neighbours that it claims. They are
    // cut below the kernel's best width only if there are too few of them to share evenly.
    const int64_t parts = CeilDiv(p.columns, kernel.column_step);
    const bool enough = even(parts) || others * parts >= 4 * threads;
    return enough || !kernel.finest_step ? kernel.column_step : kernel.finest_step;
  }
  // A kernel that reads along rows gets the widest tasks that can be shared evenly.
  int64_t parts = CeilDiv(p.columns, max_columns);
  while (!even(parts)) ++parts;
  int64_t width = RoundUp(CeilDiv(p.columns, parts), kernel.column_step);
  // Rounding up to the kernel's step can undo that, when each of many threads gets few steps.
  const auto busiest = [=](int64_t columns) {
    return CeilDiv(others * CeilDiv(p.columns, columns), threads) * Min(columns, p.columns);
  };
  const auto uneven = [=](int64_t columns) {
    return 4 * busiest(columns) * threads > 5 * others * p.columns;
  };
  for (int64_t other = width; other > 0 && uneven(width); other -= kernel.column_step) {
    if (busiest(other) < busiest(width)) width = other;
  }
  return width;
}

}  // namespace

int64_t MatrixOf(const Product& p, int64_t group) {
  if (!p.index) return group;
  const int64_t index = p.index[group];
  return Clamp(index < 0 ? index + p.stack : index, 0, p.stack - 1);
}

int64_t BlockRows(const Product& p) {
  const int64_t blocks = CeilDiv(p.rows, kMaxBlockRows);
  return blocks == 1 ? p.rows : RoundUp(CeilDiv(p.rows, blocks), 12);  // whole register tiles
}

int ThreadsFor(const Product& p, double weight_bytes, int available) {
  const double weights = static_cast<double>(p.groups) * p.depth * p.columns;
  const double results = static_cast<double>(p.groups) * p.rows * p.columns;
  return ThreadsFor(available, weights * weight_bytes + 5 * results, weights * p.rows);
}

Plan PlanFor(const Product& p, const ProductKernel& kernel, double weight_bytes, int available) {
  Plan plan;
  plan.split = SplitFor(p, kernel, weight_bytes);
  plan.row_blocks = CeilDiv(p.rows, plan.split.rows);
  const int worth = ThreadsFor(p, weight_bytes, available);
  const int64_t others = p.groups * plan.row_blocks * plan.split.slices;
  const int64_t max_columns = BlockColumns(kernel, plan.split.rows);
  plan.task_columns = TaskColumns(p, kernel, max_columns, others, worth);
  plan.column_tasks = CeilDiv(p.columns, plan.task_columns);
  // Each task of a slice has sums of its own, so those cannot be joined.
  const int64_t joined =
      plan.split.slices > 1 ? 1 : Min(max_columns / plan.task_columns, plan.column_tasks);
  plan.max_columns = joined * plan.task_columns;
  plan.tasks = others * plan.column_tasks;
  // 52 threads would take two rounds for 64 tasks, and most would sit out the second. So a few more
  // join, if the pool has them, to make the rounds whole.
  const int64_t whole_rounds = Max(plan.tasks / worth, 1);
  plan.threads = worth == 1 ? 1 : Min(CeilDiv(plan.tasks, whole_rounds), available);
  plan.is_brief = ThreadsFor(p, weight_bytes, kBrief * available) < kBrief * available;
  return plan;
}

}  // namespace bfc::cpu
