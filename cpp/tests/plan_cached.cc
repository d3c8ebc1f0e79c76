// The runners are given real threads, and kernels that only note what they were asked to compute.

#include "tests/plan_cached.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <set>

#include "cpu/arithmetic.h"
#include "cpu/run.h"
#include "tests/thread_pool.h"

namespace bfc::cpu {
namespace {

// Tasks may be few, so some threads have one more than the others.
constexpr double kMostShares = 1.5;

// Holds each thread in its first call until all have made one. So however few the cores, no thread
// can take the work of one that has yet to start.
class Attendance {
 public:
  void Expect(int threads) { expected_ = threads, seen.clear(), results = largest = calls = 0; }

  void Note(int64_t count) {
    std::unique_lock lock(mutex_);
    results += count, largest = std::max(largest, count), ++calls;
    if (!seen.insert(std::this_thread::get_id()).second) return;
    const auto all_came = [this] { return seen.size() >= expected_; };
    if (all_came() || !came_.wait_for(lock, std::chrono::seconds(60), all_came)) {
      expected_ = 0;
      came_.notify_all();
    }
  }

  std::set<std::thread::id> seen;
  int64_t results, largest, calls;

 private:
  size_t expected_;
  std::mutex mutex_;
  std::condition_variable came_;
} attendance;

Kernels NotingKernels() {
  Kernels kernels = {};
  kernels.strided = [](const StridedProduct&, const StridedBlock& block, float*) {
    attendance.Note(block.groups * block.rows * block.columns);
  };
  kernels.rows = [](const RowProgram&, const auto& tile, void*) {
    attendance.Note(tile.rows * tile.columns);
  };
  return kernels;
}

// `largest` is the most results in a task. Equally fast threads take equally many tasks.
bool Fails(const char* name, int threads, int64_t results, int64_t tasks, int64_t largest) {
  const double shares = 1.0 * CeilDiv(tasks, threads) * largest * threads / results;
  const int working = attendance.seen.size();
  if (attendance.results == results && working == Min(tasks, threads) && shares <= kMostShares)
    return false;
  std::printf("FAILED: %s: %ld of %ld results on %d threads, the busiest with %.2f shares\n", name,
              long(attendance.results), long(results), working, shares);
  return true;
}

int CheckProducts(Pool& pool) {
  constexpr struct {
    const char* name;
    int64_t groups, rows, depth, columns;
  } kProducts[] = {{"a layer with a large batch", 1, 4096, 256, 256},
                   {"a layer with a batch of 512", 1, 512, 512, 512},
                   {"a layer with a batch of 128", 1, 128, 784, 512},
                   {"the gradient of its weights", 1, 784, 128, 512},
                   {"a wide layer with a small batch", 1, 32, 1024, 4096},
                   {"the gates of an LSTM", 1, 64, 512, 2048},
                   {"a narrow head", 1, 8192, 512, 10},
                   {"attention's scores for 12 heads", 12, 256, 64, 256},
                   {"the same for a batch of 8", 96, 128, 64, 128},
                   {"an ensemble of small layers", 4000, 16, 32, 32}};
  int failures = 0;
  for (const auto& [name, groups, rows, depth, columns] : kProducts) {
    const StridedProduct p = {{1, groups}, rows, depth, columns, {}, {}, {}, {}};
    const StridedTasks plan = PlanFor(p, pool.size());
    const int64_t tasks = plan.groups * plan.row_cuts * plan.panels;
    const int64_t largest = plan.rows * (plan.panels > 1 ? kStridedPanel : columns);
    attendance.Expect(Min(tasks, pool.size()));
    Run(p, NotingKernels(), pool);
    failures += Fails(name, pool.size(), groups * rows * columns, tasks, largest);
  }
  return failures;
}

int CheckRowPrograms(Pool& pool) {
  constexpr struct {
    const char* name;
    int64_t shape[3];
    bool reduces, is_transposed;
  } kPrograms[] = {{"an optimizer's update", {1, 1, 1 << 20}, false, false},
                   {"a bias and an activation", {1, 512, 2048}, false, false},
                   {"a transposed load", {1, 1024, 1024}, false, true},
                   {"a norm", {8, 128, 768}, true, false},
                   {"a softmax over a vocabulary", {1, 64, 32000}, true, false},
                   {"a softmax over ten classes", {1, 1 << 16, 10}, true, false},
                   {"a softmax for each head", {96, 128, 128}, true, false}};
  int failures = 0;
  for (const auto& [name, shape, reduces, is_transposed] : kPrograms) {
    const int64_t strides[] = {0, is_transposed ? 1 : shape[2], is_transposed ? shape[1] : 1};
    const Access access = {nullptr, Type::kF32, strides};
    const std::vector<Instruction> loads(30, {Operation::kLoad, 0, {0}});  // Each takes a pass.
    attendance.Expect(pool.size());
    Run(RowProgram{3, shape, 1, reduces, loads.data(), int64_t(loads.size()), &access},
        NotingKernels(), pool);
    failures += Fails(name, pool.size(), shape[0] * shape[1] * shape[2], attendance.calls,
                      attendance.largest);
  }
  return failures;
}

}  // namespace

int CheckCachedPlans(int threads) {
  tests::ThreadPool pool(threads - 1);
  return CheckProducts(pool) + CheckRowPrograms(pool);
}

}  // namespace bfc::cpu
