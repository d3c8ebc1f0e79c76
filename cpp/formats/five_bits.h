// 5-bit codes: five steps need only a mask, and three share the top bits of those five words.

#pragma once

#include "formats/packing.h"

namespace bfc {

// clang-format off
constexpr Packing kFiveBits = {5, Meaning::kBiased, {
  {{0, 0, 5}}, {{1, 0, 5}}, {{2, 0, 5}}, {{3, 0, 5}}, {{4, 0, 5}},
  {{0, 5, 3}, {3, 6, 2}},
  {{1, 5, 3}, {4, 6, 2}},
  {{2, 5, 3}, {3, 5, 1}, {4, 5, 1}},
}};
// clang-format on

}  // namespace bfc
