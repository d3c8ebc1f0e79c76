#include "cpu/shared_matrices.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/plan.h"

namespace bfc::cpu {
namespace {

// Planning one more product, or sorting and moving one more group, takes about as long as reading
// this many bytes of weights.
constexpr double kBytesPerPart = 8 << 10, kBytesPerGroup = 1 << 10;
// Rows that are copied to be joined are taken this many at a time, which bounds the scratch space.
constexpr int64_t kMaxJoinedRows = 2 * kMaxBlockRows;

class OneThread final : public Pool {
  int size() const override { return 1; }
  void Schedule(std::function<void()> task) override { task(); }
};

using Pick = std::pair<int32_t, int64_t>;  // a matrix, and a group that picks it

// Runs the `count` groups from `picks` on, which share their matrix.
void RunPart(const Product& p, const Pick* picks, int64_t count, Pool& pool,
             const std::function<void(const Product&, Pool&)>& run) {
  const int64_t x_bytes = p.rows * p.depth * ElementBytes(p.x.type);
  const int64_t out_bytes = p.rows * p.columns * ElementBytes(p.out.type);
  const auto x_of = [&](int64_t i) {
    return static_cast<const char*>(p.x.data) + picks[i].second % p.x_groups * x_bytes;
  };
  const auto out_of = [&](int64_t i) {
    return static_cast<char*>(p.out.data) + picks[i].second * out_bytes;
  };
  Product part = p;
  part.groups = part.x_groups = 1, part.rows = count * p.rows, part.index = &picks->first;
  part.x.data = x_of(0), part.out.data = out_of(0);
  // Tokens that were sorted by expert already lie together.
  const int64_t first = picks[0].second;
  if (picks[count - 1].second - first == count - 1 && first % p.x_groups + count <= p.x_groups) {
    return run(part, pool);
  }
  thread_local Scratch scratch;
  const int64_t x_room = RoundUp(count * x_bytes, 64);
  char* const x = scratch.Reserve(x_room + count * out_bytes);
  char* const out = x + x_room;
  for (int64_t i = 0; i < count; ++i) std::memcpy(x + i * x_bytes, x_of(i), x_bytes);
  part.x.data = x, part.out.data = out;
  run(part, pool);
  for (int64_t i = 0; i < count; ++i) std::memcpy(out_of(i), out + i * out_bytes, out_bytes);
}

}  // namespace

bool RunByMatrix(const Product& p, double weight_bytes, Pool& pool,
                 const std::function<void(const Product&, Pool&)>& run) {
  const double matrix_bytes = weight_bytes * p.depth * p.columns;
  if (2 * p.rows > kMaxBlockRows || matrix_bytes <= kBytesPerGroup) return false;
  std::vector<Pick> picks(p.groups);
  for (int64_t group = 0; group < p.groups; ++group) picks[group] = {MatrixOf(p, group), group};
  std::sort(picks.begin(), picks.end());
  std::vector<int64_t> starts = {0};
  for (int64_t i = 1; i < p.groups; ++i) {
    const bool is_full = (i - starts.back()) * p.rows >= kMaxJoinedRows;
    if (is_full || picks[i].first != picks[i - 1].first) starts.push_back(i);
  }
  const int64_t parts = starts.size();
  starts.push_back(p.groups);
  const double cost = parts * kBytesPerPart + p.groups * kBytesPerGroup;
  if ((p.groups - parts) * matrix_bytes <= cost) return false;

  PrepareOutput(p.out.data, p.groups * p.rows * p.columns * ElementBytes(p.out.type));
  const auto run_parts = [&](int64_t begin, int64_t end, Pool& threads) {
    for (int64_t i = begin; i < end; ++i) {
      RunPart(p, &picks[starts[i]], starts[i + 1] - starts[i], threads, run);
    }
  };
  // Threads take whole matrices if one is too small to keep them all busy, and there are enough.
  Product average = p;
  average.groups = 1, average.rows = CeilDiv(p.groups * p.rows, parts);
  const int within = ThreadsFor(average, weight_bytes, 4 * pool.size());
  if (within < 4 * pool.size() && parts >= 2 * Min(within, pool.size())) {
    average.groups = parts;
    ParallelFor(pool, ThreadsFor(average, weight_bytes, pool.size()), parts,
                [&](int64_t begin, int64_t end) {
                  OneThread alone;
                  run_parts(begin, end, alone);
                });
  } else {
    run_parts(0, parts, pool);
  }
  return true;
}

}  // namespace bfc::cpu
