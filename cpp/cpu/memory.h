// Memory for the kernels' temporaries.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "problems.h"

namespace bfc::cpu {

// A buffer for one thread to reuse from call to call, so that small layers never allocate.
class Scratch {
 public:
  // At least `bytes` bytes, aligned to a cache line. Earlier contents may be lost.
  char* Reserve(int64_t bytes);

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

int ElementBytes(Type type);
}  // namespace bfc::cpu
