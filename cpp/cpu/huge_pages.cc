#include "cpu/huge_pages.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <iterator>
#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace bfc::cpu {
namespace {

std::atomic<bool> in_use{true};

constexpr int64_t kHugePage = 2 << 20;
// Smaller weights gain too little to pay for moving their neighbours.
constexpr int64_t kMinWeightBytes = kHugePage / 8;
// Moving a page takes as long as 10 to 50 reads of it, and saves about a tenth of each later read.
// So short programs move nothing, and pages take turns, which spreads the cost over many calls. The
// turns come round again, cheaply, in case another array has taken the address.
constexpr uint32_t kFirstTurn = 128, kTurns = 128, kRound = 2048;

#if defined(__linux__)

constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on; older headers lack it

// MADV_COLLAPSE would override the administrator's "never".
bool SystemAllows() {
  std::ifstream file("/sys/kernel/mm/transparent_hugepage/enabled");
  std::string modes;
  return std::getline(file, modes) && modes.find("[never]") == std::string::npos;
}

// The page may hold other arrays too. It is moved only if all of it is in memory, so that the
// process does not grow.
void Collapse(uintptr_t page) {
  static const bool allowed = SystemAllows() && sysconf(_SC_PAGESIZE) == 4096;
  unsigned char resident[kHugePage / 4096];
  void* const address = reinterpret_cast<void*>(page);
  if (allowed && mincore(address, kHugePage, resident) == 0 &&
      std::all_of(resident, std::end(resident), [](unsigned char state) { return state & 1; })) {
    madvise(address, kHugePage, kCollapse);
  }
}

void AskForHugePages(uintptr_t begin, uintptr_t end) {
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

#else

void Collapse(uintptr_t) {}
void AskForHugePages(uintptr_t, uintptr_t) {}

#endif

// Counts a read, and returns how many there have been. The table may forget an array, and threads
// may lose a count, which only delays a move.
uint32_t CountRead(uintptr_t address, int64_t bytes) {
  constexpr int kSetBits = 10, kWays = 8;
  static std::atomic<uint64_t> table[1 << kSetBits][kWays];  // a tag, then a count
  static std::atomic<uint32_t> evictions{0};
  const uint64_t hash = (address / 64 + (bytes << 20)) * 0x9e3779b97f4a7c15, tag = hash >> 22 << 32;
  auto& set = table[hash >> (64 - kSetBits)];
  for (auto& entry : set) {
    const uint64_t seen = entry.load(std::memory_order_relaxed);
    if (seen >> 32 << 32 != tag) continue;
    const uint32_t count = seen + 1;
    entry.store(tag | count, std::memory_order_relaxed);
    return count;
  }
  auto* free = std::find(std::begin(set), std::end(set), 0);
  (free == std::end(set) ? set[++evictions % kWays] : *free)
      .store(tag | 1, std::memory_order_relaxed);
  return 1;
}

}  // namespace

void UseHugePages(bool use) { in_use = use; }

void PrepareOutput(void* data, int64_t bytes) {
  if (bytes < 2 * kHugePage || !in_use) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  AskForHugePages((start + kHugePage - 1) & -kHugePage, (start + bytes) & -kHugePage);
}

void NoteWeights(const void* data, int64_t bytes) {
  if (bytes < kMinWeightBytes || !in_use) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uint32_t turn = CountRead(start, bytes) % kRound - kFirstTurn;
  if (turn >= kTurns) return;
  for (uintptr_t page = start & -kHugePage; page < start + bytes; page += kHugePage) {
    // An odd factor gives neighbours turns that are far apart.
    if (page / kHugePage * 49 % kTurns == turn) Collapse(page);
  }
}

}  // namespace bfc::cpu
