// Runs the steps of a chain in order.

#include <exception>
#include <type_traits>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/read_ahead.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

struct Alone final : Pool {
  int size() const override { return 1; }
  void Schedule(std::function<void()> task) override { task(); }
};

}  // namespace

void Run(const SplitRows& p, const Kernels& kernels, Pool& pool) {
  const int shares = pool.size() > p.most_threads ? 1 : Min(pool.size(), p.most_shares);
  if (shares == 1) return Run(p.share(0, p.rows), kernels, pool);
  // A step is checked as it is read, so any thread may find a fault.
  std::vector<std::exception_ptr> faults(shares);
  ParallelFor(pool, shares, shares, [&](int64_t begin, int64_t end) {
    try {
      Alone alone;
      Run(p.share(p.rows * begin / shares, p.rows * end / shares), kernels, alone);
    } catch (...) {
      faults[begin] = std::current_exception();
    }
  });
  for (const std::exception_ptr& fault : faults) {
    if (fault) std::rethrow_exception(fault);
  }
}

void Run(const Chain& chain, const Kernels& kernels, Pool& threads) {
  Alone alone;
  Pool& pool = chain.is_brief ? alone : threads;
  PrepareOutput(chain.arena, chain.arena_bytes);
  ProductBatch batch(kernels, pool);
  std::vector<const StridedProduct*> strided;
  const auto start = [&](const auto& problem) {
    using Problem = std::decay_t<decltype(problem)>;
    if constexpr (std::is_same_v<Problem, DenseProduct> ||
                  std::is_same_v<Problem, QuantizedProduct>) {
      batch.Add(problem);
    } else if constexpr (std::is_same_v<Problem, StridedProduct>) {
      strided.push_back(&problem);
    } else if constexpr (std::is_same_v<Problem, ReadAhead>) {
      FetchWhenIdle(problem);
    } else {
      Run(problem, kernels, pool);
    }
  };
  for (;;) {
    const std::vector<ChainProblem>& step = chain.next();
    if (step.empty()) return;
    for (const ChainProblem& problem : step) std::visit(start, problem);
    batch.Finish();
    if (!strided.empty()) Run(strided, kernels, pool);
    strided.clear();
  }
}

}  // namespace bfc::cpu
