// 4-bit codes that pick one of 16 int8 values. They lie as plain 4-bit codes do.

#pragma once

#include "formats/four_bits.h"

namespace bfc {

constexpr Packing kTable = [] {
  Packing packing = kFourBits;
  packing.meaning = Meaning::kIndex;
  return packing;
}();

}  // namespace bfc
