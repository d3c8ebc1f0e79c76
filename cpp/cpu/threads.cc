#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>

#include "cpu/read_ahead.h"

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
constexpr double kMinNanosecondsPerThread = 3000;
// Work on cached arrays comes in quick succession, so its helpers are waiting already. But
// between some cores a cache line takes 300 ns, and each hand-off moves several.
constexpr double kMinCachedNanosecondsPerThread = 6500, kWholePartNanoseconds = 25000;
// With more threads than this, neighbours share a part of the tasks.
constexpr int kMaxParts = 8;
constexpr int kMaxHelpers = 255;
// The caller invites this many helpers, and each of them this many more. Waking a thread takes
// microseconds, so a caller that invited them all would spend longer on that than on its share.
constexpr int kInvitations = 4;
// So many waiting helpers read ahead. More would contend for the hint, far from its readers.
constexpr int kFetchers = 3;

// If no core is idle at the moment that it wakes, as when Python is about to wait for the result,
// Linux may queue a helper behind its caller, and leave both on that core for milliseconds. So the
// caller lets it run, and it sleeps for an instant. Linux looks for an idle core again when it
// wakes. Setting its affinity would do the same, but that is the host's to set, and sandboxes
// forbid it.
#if defined(__linux__)
int CurrentCore() { return sched_getcpu(); }
void LetHelpersStart() { std::this_thread::yield(); }
void Leave(int core) {
  if (core == CurrentCore()) std::this_thread::sleep_for(std::chrono::microseconds(1));
}
#else
int CurrentCore() { return 0; }
void LetHelpersStart() {}
void Leave(int) {}
#endif

struct Job {
  // These two belong to the caller, so they are valid only while a task is unfinished.
  const std::function<void(int64_t, int64_t)>* run;
  Pool* pool;
  int64_t tasks;
  int threads;
  Sharing sharing;
  int part_count;
  const int callers_core = CurrentCore();
  struct alignas(64) Part {
    std::atomic<int64_t> next;
    int64_t end;
  };
  alignas(64) std::atomic<int64_t> done{0};
  std::atomic<bool> out_of_memory{false};
  Part parts[kMaxParts];

  struct Range {
    int64_t begin, end;
  };

  // The range is empty if no task is left. Unlike a compare-and-swap, the addition never has to be
  // tried again, which with many threads would make each claim wait for all the others.
  Range Claim(int thread) {
    const int sharers = (threads + part_count - 1) / part_count;
    for (int i = 0; i < part_count; ++i) {
      Part& part = parts[(thread * part_count / threads + i) % part_count];
      const int64_t left = part.end - part.next.load(std::memory_order_relaxed);
      if (left <= 0) continue;
      const bool is_brief = sharing == Sharing::kBrief || sharing == Sharing::kOwnAtOnce;
      const int64_t count = TasksToClaim(left, sharers, is_brief);
      const int64_t begin = part.next.fetch_add(count, std::memory_order_relaxed);
      if (begin < part.end) return {begin, std::min(begin + count, part.end)};
    }
    return {tasks, tasks};
  }

  // Runs a range that this thread has claimed, and then others until none is left.
  void Work(int thread, Range range) {
    for (; range.begin < range.end; range = Claim(thread)) {
      try {
        (*run)(range.begin, range.end);
      } catch (const std::bad_alloc&) {
        out_of_memory.store(true, std::memory_order_relaxed);
      }
      done.fetch_add(range.end - range.begin, std::memory_order_release);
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
  if (spins >= 256) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void Invite(const std::shared_ptr<Job>& job, int first_seat) noexcept;

void Help(int number) {
  Seat& seat = seats[number];
  for (;;) {
    const std::unique_ptr<Seat::Offer> job(seat.offer.exchange(kNothing));
    Leave((*job)->callers_core);
    // While this helper holds a range the caller cannot return, and so the pool is safe to use.
    const Job::Range range = (*job)->Claim(number + 1);
    if (range.begin < range.end) Invite(*job, kInvitations * (number + 1));
    (*job)->Work(number + 1, range);
    const auto deadline = std::chrono::steady_clock::now() + kLinger;
    for (int spins = 0; seat.offer.load(std::memory_order_relaxed) == kNothing; ++spins) {
      Seat::Offer* expected = kNothing;
      if (std::chrono::steady_clock::now() > deadline &&
          seat.offer.compare_exchange_strong(expected, nullptr)) {
        return;
      }
      if (number >= kFetchers || !FetchSome()) Relax(spins);
    }
  }
}

// It must not throw once a helper has the job, because `run` would not outlive the helper.
void Invite(const std::shared_ptr<Job>& job, int first_seat) noexcept {
  bool woke = false;
  const int end = std::min({first_seat + kInvitations, job->threads - 1, kMaxHelpers});
  for (int i = first_seat; i < end; ++i) {
    Seat& seat = seats[i];
    auto* offer = new (std::nothrow) Seat::Offer(job);
    if (!offer) break;
    Seat::Offer* previous = seat.offer.exchange(offer);
    if (!previous) {
      job->pool->Schedule([i] { Help(i); });
      woke = true;
    } else if (previous != kNothing) {
      delete previous;
    }
  }
  if (woke) LetHelpersStart();
}

}  // namespace

void ParallelFor(Pool& pool, int threads, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& run, Sharing sharing) {
  if (threads <= 1 || tasks <= 1) return run(0, tasks);
  // Shared, because a helper may start after this call has returned.
  const auto job = std::make_shared<Job>();
  job->run = &run;
  job->pool = &pool;
  job->tasks = tasks;
  job->threads = std::min<int64_t>(threads, tasks);
  job->sharing = sharing;
  const int parts = sharing >= Sharing::kOwn ? std::min(job->threads, kMaxParts) : 1;
  job->part_count = parts;
  for (int i = 0; i < parts; ++i) {
    job->parts[i].next.store(tasks * i / parts, std::memory_order_relaxed);
    job->parts[i].end = tasks * (i + 1) / parts;
  }
  Invite(job, 0);
  job->Work(0, job->Claim(0));
  for (int spins = 0; job->done.load(std::memory_order_acquire) < tasks; ++spins) Relax(spins);
  if (job->out_of_memory) throw std::bad_alloc();
}

void ShareCached(Pool& pool, double nanoseconds, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& run) {
  const int threads = ThreadsForCached(pool.size(), nanoseconds);
  const bool is_brief = nanoseconds < threads * kWholePartNanoseconds;
  ParallelFor(pool, threads, tasks, run, is_brief ? Sharing::kOwnAtOnce : Sharing::kOwn);
}

int ThreadsForCached(int available, double nanoseconds) {
  return std::clamp<double>(nanoseconds / kMinCachedNanosecondsPerThread, 1, available);
}

int64_t TasksToClaim(int64_t left, int threads, bool is_brief) {
  return std::max<int64_t>(1, left / (is_brief ? threads : 2 * threads));
}

int ThreadsFor(int available, double bytes, double multiply_adds) {
  const double nanoseconds = bytes / 20 + multiply_adds / 40;  // roughly, on one core
  const double useful = nanoseconds / kMinNanosecondsPerThread;
  return useful < 2 ? 1 : std::min<double>(useful, available);
}

}  // namespace bfc::cpu
