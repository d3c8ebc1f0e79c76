// ParallelFor under contention. Tasks write plain memory, so that ThreadSanitizer sees any write
// that the caller could read too early. A deadlock shows as a test that never ends.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <future>
#include <iterator>
#include <map>
#include <mutex>
#include <new>

#include "tests/thread_pool.h"

namespace bfc::tests {
namespace {

using cpu::Sharing;

constexpr Sharing kSharings[] = {Sharing::kLong, Sharing::kBrief, Sharing::kOwn,
                                 Sharing::kOwnAtOnce};

bool RunsEachTaskOnce(cpu::Pool& pool, int threads, int64_t tasks, Sharing sharing) {
  std::vector<int> runs(tasks);
  cpu::ParallelFor(
      pool, threads, tasks,
      [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) ++runs[i];
        if (begin % 3 == 0) std::this_thread::yield();  // lets helpers in, even on one core
      },
      sharing);
  return std::count(runs.begin(), runs.end(), 1) == tasks;
}

bool RunsEveryCount(cpu::Pool& pool) {
  bool right = true;
  for (int64_t tasks = 0; tasks < 40; ++tasks) {
    for (int threads : {1, 2, 3, 7, 13, 300}) {
      for (Sharing sharing : kSharings) right &= RunsEachTaskOnce(pool, threads, tasks, sharing);
    }
  }
  return right;
}

bool OneCaller() {
  ThreadPool pool(6);
  bool right = RunsEveryCount(pool);
  for (Sharing sharing : kSharings) right &= RunsEachTaskOnce(pool, 300, 100000, sharing);
  return right;
}

bool ManyCallers() {
  ThreadPool pool(3);
  std::vector<std::future<bool>> callers(8);
  for (auto& caller : callers) {
    caller = std::async(std::launch::async, [&] { return RunsEveryCount(pool); });
  }
  return std::all_of(callers.begin(), callers.end(), [](auto& caller) { return caller.get(); });
}

// The helpers start only after every call has returned.
bool BusyPool() {
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  ThreadPool pool(2);
  for (int i = 0; i < 2; ++i) pool.Schedule([released] { released.wait(); });
  const bool right = RunsEveryCount(pool);
  release.set_value();
  return right;
}

// XLA may call a handler on the pool's own thread.
bool CallerIsThePoolOfOne() {
  std::promise<bool> right;
  ThreadPool pool(1);
  pool.Schedule([&] { right.set_value(RunsEveryCount(pool)); });
  return right.get_future().get();
}

// Neither task can end until the other has started. The pause outlasts a waiting helper.
bool HelpersDoJoin() {
  ThreadPool pool(1);
  std::atomic<int> started{0};
  for (int round = 1; round <= 20; ++round) {
    cpu::ParallelFor(pool, 2, 2, [&](int64_t, int64_t) {
      for (++started; started < 2 * round;) std::this_thread::yield();
    });
    if (round % 2) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return started == 40;
}

// No task can end until all 64 have started, so each has its own thread. If one thread woke all the
// others, the time before the last starts would grow with their number.
bool WakingIsShared() {
  struct CountingPool final : cpu::Pool {
    std::mutex mutex;
    std::map<std::thread::id, int> wakes;
    ThreadPool threads{63};
    int size() const override { return threads.size(); }
    void Schedule(std::function<void()> task) override {
      const std::lock_guard lock(mutex);
      ++wakes[std::this_thread::get_id()];
      threads.Schedule(std::move(task));
    }
  } pool;
  std::atomic<int> started{0};
  cpu::ParallelFor(pool, 64, 64, [&](int64_t, int64_t) {
    for (++started; started < 64;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  int total = 0, most = 0;
  for (const auto& [thread, count] : pool.wakes) total += count, most = std::max(most, count);
  return total == 63 && most <= 4;
}

// Each thread's first range waits for the others', so none can have taken from another's part.
bool ThreadsStartOnTheirOwnParts() {
  constexpr int kThreads = 4, kPart = 100;
  ThreadPool pool(kThreads - 1);
  bool right = true;
  for (Sharing sharing : {Sharing::kOwn, Sharing::kOwnAtOnce, Sharing::kOwn}) {
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> started{0};
    std::map<int64_t, int64_t> first_ranges;
    std::mutex mutex;
    const auto run = [&](int64_t begin, int64_t end) {
      if (started == kThreads) return;
      {
        const std::lock_guard lock(mutex);
        first_ranges[begin] = end;
        right &= (begin == 0) == (std::this_thread::get_id() == caller);
      }
      for (++started; started < kThreads;) std::this_thread::yield();
    };
    cpu::ParallelFor(pool, kThreads, kThreads * kPart, run, sharing);
    right &= first_ranges.size() == kThreads;
    for (const auto& [begin, end] : first_ranges) {
      right &= begin % kPart == 0 && (end - begin == kPart) == (sharing == Sharing::kOwnAtOnce);
    }
  }
  return right;
}

// A helper stalls in its first range until every other task is done, the rest of its part included.
bool ASlowThreadIsHelpedWithItsPart() {
  constexpr int64_t kTasks = 200;
  ThreadPool pool(1);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> of_caller{0}, of_helper{0};
  const auto run = [&](int64_t begin, int64_t end) {
    if (std::this_thread::get_id() == caller) {
      while (of_helper == 0) std::this_thread::yield();
      of_caller += end - begin;
    } else {
      for (of_helper += end - begin; of_caller + of_helper < kTasks;) std::this_thread::yield();
    }
  };
  cpu::ParallelFor(pool, 2, kTasks, run, Sharing::kOwn);
  return of_caller + of_helper == kTasks && of_caller > kTasks / 2;
}

// Work of a moment takes no other thread, and work of a second is cut up for all of them.
bool CachedWorkTakesThreadsByItsLength() {
  ThreadPool pool(3);
  std::atomic<int> ranges{0};
  cpu::ShareCached(pool, 100, 1000, [&](int64_t, int64_t) { ++ranges; });
  if (ranges.exchange(0) != 1) return false;
  cpu::ShareCached(pool, 1e9, 1000, [&](int64_t, int64_t) {
    for (++ranges; ranges < pool.size();) std::this_thread::yield();
  });
  return ranges > pool.size();
}

bool OutOfMemoryReachesTheCaller() {
  ThreadPool pool(3);
  int caught = 0;
  for (int64_t failing = 0; failing < 50; ++failing) {
    try {
      cpu::ParallelFor(
          pool, 4, 50,
          [&](int64_t begin, int64_t end) {
            std::this_thread::yield();
            if (begin <= failing && failing < end) throw std::bad_alloc();
          },
          kSharings[failing % std::size(kSharings)]);
    } catch (const std::bad_alloc&) {
      ++caught;
    }
  }
  return caught == 50 && RunsEachTaskOnce(pool, 4, 50, Sharing::kLong);
}

}  // namespace
}  // namespace bfc::tests

int main() {
  using namespace bfc::tests;
  const std::pair<const char*, bool (*)()> tests[] = {
      {"one caller", OneCaller},
      {"many callers", ManyCallers},
      {"a busy pool", BusyPool},
      {"the caller is the pool of one", CallerIsThePoolOfOne},
      {"helpers do join", HelpersDoJoin},
      {"waking 63 helpers is shared", WakingIsShared},
      {"threads start on their own parts", ThreadsStartOnTheirOwnParts},
      {"a slow thread is helped with its part", ASlowThreadIsHelpedWithItsPart},
      {"cached work takes threads by its length", CachedWorkTakesThreadsByItsLength},
      {"out of memory reaches the caller", OutOfMemoryReachesTheCaller}};
  int passed = 0, failed = 0;
  for (const auto& [name, test] : tests) {
    const bool right = test();
    ++(right ? passed : failed);
    if (!right) std::fprintf(stderr, "FAILED: %s\n", name);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
