#include "cpu/cores.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace bfc::cpu {
namespace {

int CoresOfThisThread() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(std::thread::hardware_concurrency(), 1u);
}

}  // namespace

int CoresOf(Pool& pool) {
  using Clock = std::chrono::steady_clock;
  static std::atomic<int> cores{CoresOfThisThread()};  // a guess, until the pool has answered
  static std::atomic<Clock::time_point> next_look{Clock::time_point::min()};
  const Clock::time_point now = Clock::now();
  Clock::time_point due = next_look.load(std::memory_order_relaxed);
  if (now >= due && next_look.compare_exchange_strong(due, now + std::chrono::seconds(1))) {
    pool.Schedule([] { cores = CoresOfThisThread(); });
  }
  return cores.load(std::memory_order_relaxed);
}

}  // namespace bfc::cpu
