// Memory for the kernels' temporaries and results.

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

// A large result is usually fresh memory, and faulting it in 4 KB at a time takes longer than
// computing it. This asks for huge pages where the system gives them only on request.
void PrepareOutput(void* data, int64_t bytes);

}  // namespace bfc::cpu
