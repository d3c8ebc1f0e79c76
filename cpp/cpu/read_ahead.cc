#include "cpu/read_ahead.h"

#include <atomic>
#include <cstdint>

#include "chain.h"

namespace bfc::cpu {
namespace {

constexpr uintptr_t kLine = 64, kPiece = 32 * kLine;
constexpr auto kRelaxed = std::memory_order_relaxed;

// A prefetch never faults, so it does no harm if a range is torn, or its array has been freed.
alignas(kLine) struct {
  std::atomic<uintptr_t> end, left;
} ranges[ReadAhead::kMost];

}  // namespace

void FetchWhenIdle(const ReadAhead& hint) {
  uintptr_t left[ReadAhead::kMost];
  for (int i = 0; i < ReadAhead::kMost; ++i) {
    left[i] = hint.ranges[i].end - hint.ranges[i].begin;
    for (const auto& old : ranges) {  // One that has been begun goes on from there.
      if (left[i] && old.end.load(kRelaxed) == hint.ranges[i].end)
        left[i] = old.left.load(kRelaxed);
    }
  }
  for (int i = 0; i < ReadAhead::kMost; ++i) {
    ranges[i].end.store(hint.ranges[i].end, kRelaxed);
    ranges[i].left.store(left[i], kRelaxed);
  }
}

bool FetchSome() {
  for (auto& range : ranges) {
    uintptr_t left = range.left.load(kRelaxed);
    if (!left) continue;
    const uintptr_t bytes = left < kPiece ? left : kPiece, begin = range.end.load(kRelaxed) - left;
    if (!range.left.compare_exchange_strong(left, left - bytes, kRelaxed)) return true;
    for (uintptr_t i = 0; i < bytes; i += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(begin + i), 0, 2);
    }
    return true;
  }
  return false;
}

}  // namespace bfc::cpu
