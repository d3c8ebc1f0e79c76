// 6-bit codes: of every four steps, three need only a mask, and one shares their top bits.

#pragma once

#include "formats/packing.h"

namespace bfc {

// clang-format off
constexpr Packing kSixBits = {6, Meaning::kBiased, {
  {{0, 0, 6}}, {{1, 0, 6}}, {{2, 0, 6}}, {{0, 6, 2}, {1, 6, 2}, {2, 6, 2}},
  {{3, 0, 6}}, {{4, 0, 6}}, {{5, 0, 6}}, {{3, 6, 2}, {4, 6, 2}, {5, 6, 2}},
}};
// clang-format on

}  // namespace bfc
