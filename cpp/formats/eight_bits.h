// 8-bit codes: each step is a word.

#pragma once

#include "formats/packing.h"

namespace bfc {

// clang-format off
constexpr Packing kEightBits = {8, Meaning::kTwosComplement, {
  {{0, 0, 8}}, {{1, 0, 8}}, {{2, 0, 8}}, {{3, 0, 8}},
  {{4, 0, 8}}, {{5, 0, 8}}, {{6, 0, 8}}, {{7, 0, 8}},
}};
// clang-format on

}  // namespace bfc
