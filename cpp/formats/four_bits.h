// 4-bit codes: a word holds one step in the low halves of its bytes, and the next in the high.

#pragma once

#include "formats/packing.h"

namespace bfc {

// clang-format off
constexpr Packing kFourBits = {4, Meaning::kTwosComplement, {
  {{0, 0, 4}}, {{0, 4, 4}}, {{1, 0, 4}}, {{1, 4, 4}},
  {{2, 0, 4}}, {{2, 4, 4}}, {{3, 0, 4}}, {{3, 4, 4}},
}};
// clang-format on

}  // namespace bfc
