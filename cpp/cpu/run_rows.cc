// Cuts a row program into tiles, and shares those among threads.

#include <algorithm>

#include "cpu/arithmetic.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// The elements of a tile. Half a dozen registers of them fit in a 32 KB L1.
constexpr int64_t kTileElements = 1024;
// The arrays of a program with fewer tiles are likely to lie in L2.
constexpr int64_t kCachedTiles = 32;
constexpr int kWidestVector = 16;

bool LoadsTransposed(const RowProgram& p) {
  return std::any_of(p.instructions, p.instructions + p.length, [&](const Instruction& i) {
    if (i.operation != Operation::kLoad) return false;
    const int64_t* const last = p.accesses[i.from[0]].strides + p.rank - 1;
    return last[0] > 2 && last[-1] == 1;
  });
}

char* Registers(const RowProgram& p, int64_t register_words) {
  thread_local Scratch scratch;
  return scratch.Reserve(p.registers * register_words * sizeof(float));
}

// The spare vector puts each register in other cache sets than the last.
int64_t RegisterWords(int64_t rows, int64_t columns) {
  return rows * RoundUp(columns, kWidestVector) + kWidestVector;
}

}  // namespace

void Run(const RowProgram& p, const Kernels& kernels, Pool& pool) {
  if (p.length == 0) return;
  const int last = p.rank - 1;
  // In a loop, a small program takes less time than the divisions below.
  if (p.rank == 2 && RegisterWords(p.shape[0], p.shape[1]) <= kTileElements + kWidestVector) {
    const int64_t first[2] = {}, words = RegisterWords(p.shape[0], p.shape[1]);
    return kernels.rows(p, {first, p.shape[0], p.shape[1], words}, Registers(p, words));
  }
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
  const int64_t words = RegisterWords(sizes[last - 1], sizes[last]);
  const double nanoseconds = tiles * p.length * (5 + words * 0.035);

  const auto run = [&](int64_t begin, int64_t end) {
    char* const registers = Registers(p, words);
    int64_t first[kMaxRowRank];
    for (int64_t axis = last, rest = begin; axis >= 0; rest /= counts[axis--]) {
      first[axis] = rest % counts[axis] * sizes[axis];
    }
    for (int64_t number = begin; number < end; ++number) {
      const auto extent = [&](int axis) { return Min(sizes[axis], p.shape[axis] - first[axis]); };
      const bool fetches = tiles >= kCachedTiles && number + 1 < end;
      kernels.rows(p, {first, extent(last - 1), extent(last), words, fetches}, registers);
      for (int axis = last; axis >= 0 && (first[axis] += sizes[axis]) >= p.shape[axis]; --axis) {
        first[axis] = 0;
      }
    }
  };
  ShareCached(pool, nanoseconds, tiles, std::ref(run));
}

}  // namespace bfc::cpu
