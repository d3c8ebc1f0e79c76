#include "cpu/memory.h"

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

}  // namespace bfc::cpu
