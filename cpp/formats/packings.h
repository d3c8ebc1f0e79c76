// The ways of packing codes. Each has a twin in jax_biasfc/_formats/packings/.

#pragma once

#include "formats/eight_bits.h"
#include "formats/five_bits.h"
#include "formats/four_bits.h"
#include "formats/six_bits.h"
#include "formats/table.h"

namespace bfc {

// Exported programs name a packing by its position here, so a new one goes at the end.
constexpr Packing kPackings[] = {kEightBits, kFourBits, kFiveBits, kSixBits, kTable};
constexpr int kPackingCount = sizeof kPackings / sizeof *kPackings;

// The two of format version 1, which have kernels of their own for every number of rows.
constexpr int kBytePacking = 0, kNibblePacking = 1;

}  // namespace bfc
