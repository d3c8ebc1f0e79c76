// Runs the two problems of a key-value cache: products that read it, and updates in place.

#include <cstring>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// A task reads all heads of a range of positions, which is one run of memory. The positions are cut
// until there are about this many tasks.
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kPositionStep = 64;
// A sum over the positions has partial sums for each range. With this many positions for each row
// of x, those are small beside the weights that the range holds.
constexpr int64_t kPositionsPerRow = 16;
constexpr int64_t kMaxPositions = 16 << 10;  // keeps any one running sum accurate

// Depends on the shapes alone, because it decides the order of the additions.
int64_t TaskPositions(const InterleavedProduct& p, int64_t entries, int64_t positions) {
  const int64_t fewest = p.transpose_w ? kPositionStep : kPositionsPerRow * Max(p.rows, 8);
  const int64_t ranges = Clamp(positions / fewest, 1, CeilDiv(kEnoughTasks, entries));
  return Min(RoundUp(CeilDiv(positions, ranges), kPositionStep), kMaxPositions);
}

}  // namespace

void Run(const InterleavedProduct& p, const Kernels& kernels, Pool& pool) {
  if (p.groups == 0 || p.rows == 0 || p.columns == 0) return;
  const int64_t entries = p.groups / p.heads, entry_size = p.heads * p.rows * p.columns;
  float* const out = static_cast<float*>(p.out.data);
  PrepareOutput(out, entries * entry_size * sizeof(float));
  if (p.depth == 0) return void(std::memset(out, 0, entries * entry_size * sizeof(float)));

  const int64_t positions = p.transpose_w ? p.columns : p.depth;
  const int64_t step = TaskPositions(p, entries, positions), ranges = CeilDiv(positions, step);
  // The first range of each entry sums into the result, and the others are added to it in order.
  const int64_t others = p.transpose_w ? 0 : ranges - 1;
  thread_local Scratch scratch;
  float* const partial =
      reinterpret_cast<float*>(scratch.Reserve(entries * others * entry_size * sizeof(float)));
  const auto sums_of = [=](int64_t entry, int64_t range) {
    return others && range ? partial + (entry * others + range - 1) * entry_size
                           : out + entry * entry_size;
  };
  const int threads = ThreadsFor(p, ElementBytes(p.w.type), pool.size());
  ParallelFor(pool, threads, entries * ranges, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t entry = task / ranges, range = task % ranges;
      Block block = {entry * p.heads, MatrixOf(p, entry), 0, p.rows, 0, p.columns, 0, p.depth};
      (p.transpose_w ? block.column : block.k) = range * step;
      (p.transpose_w ? block.columns : block.depth) = Min(step, positions - range * step);
      kernels.interleaved(p, block, sums_of(entry, range));
    }
  });
  for (int64_t entry = 0; entry < entries; ++entry) {
    for (int64_t range = 1; range <= others; ++range) {
      float* __restrict const to = sums_of(entry, 0);
      const float* __restrict const from = sums_of(entry, range);
      for (int64_t i = 0; i < entry_size; ++i) to[i] += from[i];
    }
  }
}

void Run(const RowUpdate& p, const Kernels&, Pool&) {
  char* const out = static_cast<char*>(p.out);
  if (out != p.array) std::memcpy(out, p.array, p.rows * p.row_bytes);
  for (int64_t i = 0; i < p.count; ++i) {
    if (p.index[i] < 0 || p.index[i] >= p.rows) continue;
    // The values may be the array itself, if a program updates it with its own contents.
    std::memmove(out + p.index[i] * p.row_bytes,
                 static_cast<const char*>(p.values) + i * p.row_bytes, p.row_bytes);
  }
}

}  // namespace bfc::cpu
