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
  switch (type) {
    case Type::kI8:
    case Type::kU8:
      return 1;
    case Type::kBF16:
    case Type::kF16:
      return 2;
    case Type::kF32:
    case Type::kI32:
      return 4;
    case Type::kF64:
      return 8;
  }
  __builtin_trap();
}

}  // namespace bfc::cpu
