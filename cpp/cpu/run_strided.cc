// Shares strided products among threads, so that each keeps what it can in its own cache.

#include "cpu/arithmetic.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// A task has this many rows, unless threads share the columns. It is whole register tiles.
constexpr int64_t kTaskRows = 12;
// Weights of up to this size stay in every thread's cache, beside the other arrays of a loop.
constexpr int64_t kSharedWeights = 16 << 10;

constexpr int64_t kOwnWeights = 192 << 10;  // More than these do not stay in one thread's cache.
constexpr double kLongShare = 400e3;        // nanoseconds

double Nanoseconds(const StridedProduct& p) {
  // Each weight is loaded once, which takes as long as to multiply it by a few rows.
  const double vectors = static_cast<double>(p.depth + 8) * CeilDiv(p.columns, 16);
  const double groups = p.groups[0] * p.groups[1];
  const bool is_beyond_l2 = groups * p.depth * p.columns > kOwnWeights;
  return groups * (20 + vectors * (p.rows + (is_beyond_l2 ? 8 : 3)) * 0.2);
}

// Tasks are whole groups if there are enough. Otherwise they are rows, which row programs share
// out in the same way, unless that would have each thread read large weights for few rows.
StridedTasks TasksOf(const StridedProduct& p, int threads) {
  const int64_t groups = p.groups[0] * p.groups[1], panels = CeilDiv(p.columns, kStridedPanel);
  if (groups % threads == 0 || groups >= 4 * threads) return {groups, 1, 1, p.rows};
  const bool likes_rows = p.rows >= p.columns || p.depth * p.columns <= kSharedWeights;
  if (p.rows >= 8 * threads && (likes_rows || panels < threads)) {
    const int64_t rows = p.rows < 8 * kTaskRows * threads ? CeilDiv(p.rows, threads) : kTaskRows;
    return {groups, CeilDiv(p.rows, rows), 1, rows};
  }
  // With few panels for many threads, the rows are cut too.
  const int64_t cuts = Min(CeilDiv(threads, groups * panels), CeilDiv(p.rows, kTaskRows));
  const int64_t rows =
      CeilDiv(p.rows, panels % threads && p.rows >= 4 * kTaskRows ? threads : cuts);
  return {groups, CeilDiv(p.rows, rows), panels, rows};
}

void RunBlock(const StridedProduct& p, StridedBlock block, const Kernels& kernels) {
  thread_local Scratch scratch;
  char* const room = scratch.Reserve(kStridedScratchFloats * sizeof(float));
  const int64_t end = Min(block.row + block.rows, p.rows);
  const int64_t rows = end - block.row;
  const int64_t step =
      rows <= kStridedRows ? rows : RoundUp(CeilDiv(rows, CeilDiv(rows, kStridedRows)), kTaskRows);
  block.columns = Min(block.columns, p.columns - block.column);
  for (; block.row < end; block.row += step) {
    block.rows = Min(step, end - block.row);
    kernels.strided(p, block, reinterpret_cast<float*>(room));
  }
}

// Neighbouring tasks are joined into blocks.
void RunTasks(const StridedProduct& p, const StridedTasks& tasks, int64_t begin, int64_t end,
              const Kernels& kernels) {
  const int64_t in_group = tasks.row_cuts * tasks.panels;
  for (int64_t count; begin < end; begin += count) {
    const int64_t group = begin / in_group, within = begin % in_group;
    StridedBlock block = {group, 1, within / tasks.panels * tasks.rows, tasks.rows, 0, p.columns};
    if (within == 0 && end - begin >= in_group) {
      block.groups = (end - begin) / in_group, block.rows = p.rows;
      count = block.groups * in_group;
    } else if (tasks.panels == 1) {
      block.rows *= count = Min(end - begin, in_group - within);
    } else {
      count = Min(end - begin, tasks.panels - within % tasks.panels);
      block.column = within % tasks.panels * kStridedPanel, block.columns = count * kStridedPanel;
    }
    RunBlock(p, block, kernels);
  }
}

}  // namespace

StridedTasks PlanFor(const StridedProduct& p, int available) {
  return TasksOf(p, ThreadsForCached(available, Nanoseconds(p)));
}

void Run(const StridedProduct& p, const Kernels& kernels, Pool& pool) {
  Run(std::vector{&p}, kernels, pool);
}

void Run(const std::vector<const StridedProduct*>& products, const Kernels& kernels, Pool& pool) {
  double nanoseconds = 0;
  for (const StridedProduct* p : products) nanoseconds += Nanoseconds(*p);
  const int threads = ThreadsForCached(pool.size(), nanoseconds);
  if (threads == 1) {
    for (const StridedProduct* p : products) {
      RunBlock(*p, {0, p->groups[0] * p->groups[1], 0, p->rows, 0, p->columns}, kernels);
    }
    return;
  }
  // A share is the same fraction of every product's tasks. Long work has several for each thread,
  // so that one which starts late is helped.
  struct Shares {
    const std::vector<const StridedProduct*>& products;
    const Kernels& kernels;
    int threads, count;
  };
  const Shares shares = {products, kernels, threads,
                         threads * (nanoseconds > threads * kLongShare ? 8 : 4)};
  ShareCached(pool, nanoseconds, shares.count, [&shares](int64_t begin, int64_t end) {
    for (const StridedProduct* p : shares.products) {
      const StridedTasks tasks = TasksOf(*p, shares.threads);
      const int64_t count = tasks.groups * tasks.row_cuts * tasks.panels;
      RunTasks(*p, tasks, count * begin / shares.count, count * end / shares.count, shares.kernels);
    }
  });
}

}  // namespace bfc::cpu
