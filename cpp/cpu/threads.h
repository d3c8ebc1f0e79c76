// Shares numbered tasks between the calling thread and a pool that belongs to someone else.

#pragma once

#include <cstdint>
#include <functional>

namespace bfc::cpu {

class Pool {
 public:
  virtual int size() const = 0;  // how many threads may work on one call, the caller included
  // A helper may call this too, but never after its ParallelFor has returned.
  virtual void Schedule(std::function<void()> task) = 0;

 protected:
  ~Pool() = default;
};

enum class Sharing {
  kLong,   // Threads take ranges from one list.
  kBrief,  // The same, in longer ranges.
  // Each thread starts on the same part of the tasks at every call, which its own cache may still
  // hold. It then helps with the others.
  kOwn,
  kOwnAtOnce,  // The same, for work of microseconds: a part is claimed whole.
};

// Calls `run(begin, end)` on ranges that cover [0, tasks), on up to `threads` threads. The caller
// claims ranges too, and waits only for those that another thread has started, so a busy pool
// cannot deadlock it. If a range throws std::bad_alloc, so does this, once all have ended.
void ParallelFor(Pool& pool, int threads, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& run, Sharing = Sharing::kLong);

// The same, for work on cached arrays that would take one thread about this long.
void ShareCached(Pool& pool, double nanoseconds, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& run);
int ThreadsForCached(int available, double nanoseconds);

// How many of the tasks that are left a thread takes at once. Long ranges at first keep streams of
// memory unbroken, and short ones at the end let the threads finish together. In brief work a
// slow thread costs less than starting new streams does, so there the ranges are twice as long.
int64_t TasksToClaim(int64_t left, int threads, bool is_brief);

// How many of the available threads pay off, for work that moves this many bytes and does this much
// arithmetic.
int ThreadsFor(int available, double bytes, double multiply_adds = 0);

}  // namespace bfc::cpu
