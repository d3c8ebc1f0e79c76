#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace bfc::cpu {
namespace {

// Waking a pool thread takes about as long as a 1 MB layer does. So a helper that has finished
// waits this long for the next call, which in a model comes within microseconds, before it gives
// its thread back.
constexpr std::chrono::microseconds kLinger{100};
// Even a waiting helper costs a few cache misses to reach.
constexpr double kMinNanosecondsPerThread = 4000;
constexpr int kMaxHelpers = 255;

// If no core is idle at the moment that it wakes, as when Python is about to wait for the result,
// Linux may queue a helper behind its caller, and leave both on that core for milliseconds. So the
// caller lets it run, and it moves to another of its cores. It then gets all of them back.
#if defined(__linux__)
int CurrentCore() { return sched_getcpu(); }
void LetHelpersStart() { std::this_thread::yield(); }
void Leave(int core) {
  cpu_set_t allowed;
  if (core != CurrentCore() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}
#else
int CurrentCore() { return 0; }
void LetHelpersStart() {}
void Leave(int) {}
#endif

struct Job {
  const std::function<void(int64_t, int64_t)>* run;  // valid while a task is unfinished
  int64_t tasks;
  int threads;
  const int callers_core = CurrentCore();
  std::atomic<int64_t> next{0}, done{0};
  std::atomic<bool> out_of_memory{false};

  void Work() {
    for (int64_t begin = next.load(std::memory_order_relaxed); begin < tasks;) {
      // Long ranges first keep memory streams unbroken; short ones last even out the finish.
      const int64_t count = std::max<int64_t>(1, (tasks - begin) / (2 * threads));
      if (!next.compare_exchange_weak(begin, begin + count, std::memory_order_relaxed)) continue;
      try {
        (*run)(begin, begin + count);
      } catch (const std::bad_alloc&) {
        out_of_memory.store(true, std::memory_order_relaxed);
      }
      done.fetch_add(count, std::memory_order_release);
      begin = next.load(std::memory_order_relaxed);
    }
  }
};

// A helper holds a seat from when it is scheduled until it leaves. That bounds how many can be
// queued or spinning, however many callers there are. A seat offers only the latest job, so a
// helper that was slow to wake joins the call that is running by then.
struct alignas(64) Seat {
  using Offer = std::shared_ptr<Job>;
  std::atomic<Offer*> offer{nullptr};  // null while the seat is free, else kNothing or a job
};

Seat seats[kMaxHelpers];
Seat::Offer nothing;
Seat::Offer* const kNothing = &nothing;

// Spins briefly, then lets other threads have the core, in case they outnumber the cores.
void Relax(int spins) {
  if (spins >= 64) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void Help(Seat& seat) {
  for (;;) {
    const std::unique_ptr<Seat::Offer> job(seat.offer.exchange(kNothing));
    Leave((*job)->callers_core);
    (*job)->Work();
    const auto deadline = std::chrono::steady_clock::now() + kLinger;
    for (int spins = 0; seat.offer.load(std::memory_order_relaxed) == kNothing; ++spins) {
      Seat::Offer* expected = kNothing;
      if (std::chrono::steady_clock::now() > deadline &&
          seat.offer.compare_exchange_strong(expected, nullptr)) {
        return;
      }
      Relax(spins);
    }
  }
}

// It must not throw once a helper has the job, because `run` would not outlive the helper.
void Invite(Pool& pool, const std::shared_ptr<Job>& job) noexcept {
  bool woke = false;
  for (int i = 0; i < std::min(job->threads - 1, kMaxHelpers); ++i) {
    Seat& seat = seats[i];
    auto* offer = new (std::nothrow) Seat::Offer(job);
    if (!offer) break;
    Seat::Offer* previous = seat.offer.exchange(offer);
    if (!previous) {
      pool.Schedule([&seat] { Help(seat); });
      woke = true;
    } else if (previous != kNothing) {
      delete previous;
    }
  }
  if (woke) LetHelpersStart();
}

}  // namespace

void ParallelFor(Pool& pool, int threads, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& run) {
  if (threads <= 1 || tasks <= 1) return run(0, tasks);
  // Shared, because a helper may start after this call has returned.
  const auto job = std::make_shared<Job>();
  job->run = &run;
  job->tasks = tasks;
  job->threads = std::min<int64_t>(threads, tasks);
  Invite(pool, job);
  job->Work();
  for (int spins = 0; job->done.load(std::memory_order_acquire) < tasks; ++spins) Relax(spins);
  if (job->out_of_memory) throw std::bad_alloc();
}

int ThreadsFor(const Pool& pool, double bytes, double multiply_adds) {
  const double nanoseconds = bytes / 20 + multiply_adds / 40;  // roughly, on one core
  const double useful = nanoseconds / kMinNanosecondsPerThread;
  return useful < 2 ? 1 : std::min<double>(useful, pool.size());
}

}  // namespace bfc::cpu
