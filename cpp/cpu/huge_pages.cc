#include "cpu/huge_pages.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <iterator>
#include <string>

#if defined(__linux__)
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace bfc::cpu {
namespace {

std::atomic<bool> results_ask{true}, weights_move{false};

constexpr int64_t kHugePage = 2 << 20;
// Smaller weights gain too little to pay for moving their neighbours.
constexpr int64_t kMinWeightBytes = kHugePage / 8;
// Moving a page takes as long as 10 to 50 reads of it, and saves about a tenth of each later read.
// So short programs move nothing, and pages take turns, which spreads the cost over many calls. The
// turns come round again, cheaply, in case another array has taken the address.
constexpr uint32_t kFirstTurn = 128, kTurns = 128, kRound = 2048;

#if defined(__linux__)

constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on; older headers lack it

constexpr int64_t kSmallPage = 4096;

// Empty if the file cannot be read.
std::string FirstLine(const char* path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// MADV_COLLAPSE would override the administrator's "never".
bool SystemAllows() {
  const std::string modes = FirstLine("/sys/kernel/mm/transparent_hugepage/enabled");
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

// Whether all of a huge page's memory is present, and belongs to this process alone. Moving any
// other page would cost memory: it would fill the gaps, or copy what a forked worker shares with
// its parent. The flags are those of Linux's /proc/pid/pagemap, which has a word for each small
// page.
bool IsResidentAndPrivate(uintptr_t page) {
  constexpr uint64_t kPresent = 1ull << 63, kFileOrShared = 1ull << 61, kExclusive = 1ull << 56;
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  uint64_t words[kHugePage / kSmallPage];
  const bool read =
      pread(file, words, sizeof words, page / kSmallPage * sizeof(uint64_t)) == sizeof words;
  close(file);
  return read && std::all_of(words, std::end(words), [](uint64_t word) {
           return (word & (kPresent | kFileOrShared | kExclusive)) == (kPresent | kExclusive);
         });
}

// A move puts the whole page on the node that held most of it, whatever the policy says. A policy
// can be set on the thread, or on the range. Containers often refuse to tell, and then only a
// machine with one node is safe.
bool MayHaveNumaPolicy(uintptr_t page) {
  constexpr unsigned long kOfAddress = 2;  // MPOL_F_ADDR. The default policy is 0.
  int of_thread = 0, of_range = 0;
  if (syscall(SYS_get_mempolicy, &of_thread, nullptr, 0ul, nullptr, 0ul) != 0 ||
      syscall(SYS_get_mempolicy, &of_range, nullptr, 0ul, page, kOfAddress) != 0) {
    const std::string nodes = FirstLine("/sys/devices/system/node/online");
    return nodes.find_first_of(",-") != std::string::npos;
  }
  return of_thread != 0 || of_range != 0;
}

// The page may hold other arrays too, which move with it.
void Collapse(uintptr_t page) {
  static const bool allowed = SystemAllows() && sysconf(_SC_PAGESIZE) == kSmallPage;
  if (allowed && IsResidentAndPrivate(page) && !MayHaveNumaPolicy(page)) {
    madvise(reinterpret_cast<void*>(page), kHugePage, kCollapse);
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

void UseHugePages(bool for_results, bool for_weights) {
  results_ask = for_results;
  weights_move = for_weights;
}

void PrepareOutput(void* data, int64_t bytes) {
  if (bytes < 2 * kHugePage || !results_ask) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  AskForHugePages((start + kHugePage - 1) & -kHugePage, (start + bytes) & -kHugePage);
}

void NoteWeights(const void* data, int64_t bytes) {
  if (bytes < kMinWeightBytes || !weights_move) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uint32_t turn = CountRead(start, bytes) % kRound - kFirstTurn;
  if (turn >= kTurns) return;
  for (uintptr_t page = start & -kHugePage; page < start + bytes; page += kHugePage) {
    // An odd factor gives neighbours turns that are far apart.
    if (page / kHugePage * 49 % kTurns == turn) Collapse(page);
  }
}

}  // namespace bfc::cpu
