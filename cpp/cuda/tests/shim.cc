// The scheduler. It is compiled without sanitizers, which would slow every switch of fibers.

#include "cuda/tests/shim.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace bfc::cuda {
namespace emulation {
namespace {

constexpr int kMaxThreads = 256;
constexpr size_t kStackBytes = (64 << 10) + 320;  // the excess spreads the stacks over the cache

enum class State { kDone, kAtBarrier, kAtWarp };

struct Copy {
  void* to;
  const void* from;
  int bytes, batch;
};

using Jump = void* [5];

struct Fiber {
  Jump jump;
  bool started = false;
  State state;
  Site site;
  int exchanges, batches;
  std::vector<Copy> copies;
};

Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
Offer offers[2][kMaxThreads];  // two, since a lane may offer again before the others have read
Jump scheduler;
const std::function<void()>* kernel;
bool backwards = false;

// Unlike swapcontext, these make no system call.
[[gnu::noipa]] void JumpTo(Jump& jump) { __builtin_longjmp(jump, 1); }

[[gnu::noipa]] void Yield(State state, Site site) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.site = site;
  if (!__builtin_setjmp(fiber.jump)) JumpTo(scheduler);
}

void Work() {
  for (;;) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.exchanges = fiber.batches = 0;
    (*kernel)();
    if (!fiber.copies.empty()) Fail("a thread ended with copies in flight");
    Yield(State::kDone, {"", 0});
  }
}

[[gnu::noipa]] void Start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, Work, 0);
  fibers[thread].started = true;
  setcontext(&context);
}

[[gnu::noipa]] void Resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  fibers[thread].started ? JumpTo(fibers[thread].jump) : Start(thread);
}

void RequireTogether(int first, int count, int step, const char* message) {
  const Fiber& a = fibers[first];
  for (int i = step; i < count; i += step) {
    const Fiber& b = fibers[first + i];
    if (a.state != b.state || a.site.line != b.site.line ||
        (a.site.file != b.site.file && std::strcmp(a.site.file, b.site.file))) {
      Fail(message, a.state == State::kDone ? b.site : a.site);
    }
  }
}

}  // namespace

void Fail(const char* message, Site site) {
  std::fprintf(stderr, "FAILED in emulation: %s\n", message);
  if (site.line) std::fprintf(stderr, "  at %s:%d\n", site.file, site.line);
  std::abort();
}

// Each warp runs as far ahead of the others as barriers let it, and alternate blocks take their
// threads in opposite orders. A missing barrier so tends to give a wrong result.
void RunBlock(int threads, const std::function<void()>& body) {
  if (threads % 32 || threads > kMaxThreads) Fail("this block size is not emulated");
  kernel = &body;
  backwards = !backwards;
  do {
    for (int i = 0; i < threads; i += 32) {
      const int first = backwards ? threads - 32 - i : i;
      do {
        for (int lane = 0; lane < 32; ++lane) Resume(first + (backwards ? 31 - lane : lane));
        RequireTogether(first, 32, 1, "divergent lanes at a barrier or a shuffle");
      } while (fibers[first].state == State::kAtWarp);
    }
    RequireTogether(0, threads, 32, "divergent warps at a barrier");
  } while (fibers[0].state != State::kDone);
}

void AwaitBlock(Site site) { Yield(State::kAtBarrier, site); }

const Offer* Exchange(const Offer& mine, Site site) {
  Offer* all = offers[fibers[threadIdx.x].exchanges++ % 2];
  all[threadIdx.x] = mine;
  Yield(State::kAtWarp, site);
  return all + threadIdx.x / 32 * 32;
}

void FinishBatches(int pending) {
  Fiber& fiber = fibers[threadIdx.x];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->batch < fiber.batches - pending; ++copy) {
    // Calls into the C library, where AddressSanitizer checks both ranges.
    std::memset(copy->to, 0, 16);
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

}  // namespace emulation

using namespace emulation;

void StartCopy(void* to, const void* from, int bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16) {
    Fail("misaligned copy");
  }
  if (bytes < 0 || bytes > 16) Fail("a copy has up to 16 bytes");
  std::memset(to, 0xff, 16);
  Fiber& fiber = fibers[threadIdx.x];
  fiber.copies.push_back({to, from, bytes, fiber.batches});
}

void CloseBatch() { ++fibers[threadIdx.x].batches; }

// Like the tensor cores, it ignores a float32's low 13 bits and rounds its sums toward zero.
void emulation::Multiply(bool pairs, const Offer& operands, float (&d)[4], Site site) {
  const auto cut = [](uint32_t word) -> double { return __uint_as_float(word & 0xffffe000); };
  const Offer* lanes = Exchange(operands, site);
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    double sum = d[i];
    for (int k = 0; k < 8; ++k) {
      const uint32_t a = lanes[row % 8 * 4 + k % 4].words[row / 8 + k / 4 * 2];
      const uint32_t b = lanes[column * 4 + k % 4].words[4 + k / 4];
      sum += pairs ? double{Half(a, 0)} * Half(b, 0) + double{Half(a, 1)} * Half(b, 1)
                   : cut(a) * cut(b);
    }
    d[i] = BitCast<double>(BitCast<uint64_t>(sum) & ~uint64_t{0} << (52 - 23));
  }
}

}  // namespace bfc::cuda
