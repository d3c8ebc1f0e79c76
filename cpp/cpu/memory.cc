#include "cpu/memory.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace bfc::cpu {

char* Scratch::Reserve(int64_t bytes) {
  if (bytes > capacity_ || !lines_) {
    lines_.reset();
    lines_.reset(new Line[bytes / sizeof(Line) + 1]);
    capacity_ = bytes;
  }
  return reinterpret_cast<char*>(lines_.get());
}

int ElementBytes(Type type) {
  return type == Type::kF64                          ? 8
         : type == Type::kI8                         ? 1
         : type == Type::kBF16 || type == Type::kF16 ? 2
                                                     : 4;
}

void PrepareOutput([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: may fail
#endif
}

}  // namespace bfc::cpu
