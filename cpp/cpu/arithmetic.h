// Integer helpers. They are static so that each instruction set compiles its own copy: the linker
// would otherwise keep one, perhaps with instructions that this CPU lacks.

#pragma once

#include <cstdint>

namespace bfc::cpu {

static constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t Max(int64_t a, int64_t b) { return a < b ? b : a; }
static constexpr int64_t Clamp(int64_t a, int64_t low, int64_t high) {
  return Max(low, Min(a, high));
}
static constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace bfc::cpu
