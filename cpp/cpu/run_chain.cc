// Runs the steps of a chain in order, and cuts its row programs into tiles.

#include <algorithm>
#include <type_traits>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/read_ahead.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// The elements of a tile. Half a dozen registers of them fit in a 32 KB L1.
constexpr int64_t kTileElements = 1024;
constexpr int kWidestVector = 16;

bool LoadsTransposed(const RowProgram& p) {
  return std::any_of(p.instructions, p.instructions + p.length, [&](const Instruction& i) {
    if (i.operation != Operation::kLoad) return false;
    const int64_t* const last = p.accesses[i.from[0]].strides + p.rank - 1;
    return last[0] > 2 && last[-1] == 1;
  });
}

}  // namespace

void Run(const RowProgram& p, const Kernels& kernels, Pool& pool) {
  const int last = p.rank - 1;
  int64_t sizes[kMaxRowRank], counts[kMaxRowRank];  // of a tile, and of tiles, along each axis
  for (int axis = 0; axis < last - 1; ++axis) sizes[axis] = 1;
  const int64_t fewest_rows = LoadsTransposed(p) ? kWidestVector : 1;
  sizes[last] = p.reduces ? p.shape[last] : Min(p.shape[last], kTileElements / fewest_rows);
  const int64_t padded = RoundUp(sizes[last], kWidestVector);
  sizes[last - 1] = Min(RoundUp(Max(kTileElements / padded, 1), fewest_rows), p.shape[last - 1]);
  int64_t tiles = 1;
  for (int axis = 0; axis <= last; ++axis) {
    tiles *= counts[axis] = CeilDiv(p.shape[axis], sizes[axis]);
  }
  // The spare vector puts each register in other cache sets than the last.
  const int64_t register_words = sizes[last - 1] * padded + kWidestVector;
  // For one element, an instruction takes about as long as two multiply-adds of a product.
  const int threads = ThreadsFor(pool.size(), 0, 2.0 * tiles * register_words * p.length);

  ParallelFor(pool, threads, tiles, [&](int64_t begin, int64_t end) {
    thread_local Scratch scratch;
    char* const registers = scratch.Reserve(p.registers * register_words * sizeof(float));
    for (int64_t number = begin; number < end; ++number) {
      int64_t first[kMaxRowRank];
      for (int64_t axis = last, rest = number; axis >= 0; rest /= counts[axis--]) {
        first[axis] = rest % counts[axis] * sizes[axis];
      }
      const auto extent = [&](int axis) { return Min(sizes[axis], p.shape[axis] - first[axis]); };
      kernels.rows(p, {first, extent(last - 1), extent(last), register_words}, registers);
    }
  });
}

void Run(const Chain& chain, const Kernels& kernels, Pool& pool) {
  PrepareOutput(chain.arena, chain.arena_bytes);
  ProductBatch batch(kernels, pool);
  const auto start = [&](const auto& problem) {
    using Problem = std::decay_t<decltype(problem)>;
    if constexpr (std::is_same_v<Problem, DenseProduct> ||
                  std::is_same_v<Problem, QuantizedProduct>) {
      batch.Add(problem);
    } else if constexpr (std::is_same_v<Problem, ReadAhead>) {
      FetchWhenIdle(problem);
    } else {
      Run(problem, kernels, pool);
    }
  };
  for (std::vector<ChainProblem> step; chain.next(step), !step.empty(); step.clear()) {
    for (const ChainProblem& problem : step) std::visit(start, problem);
    batch.Finish();
  }
}

}  // namespace bfc::cpu
