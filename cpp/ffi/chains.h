// Reads the program of the `chain` target, which docs/architecture.md describes, and checks that
// each of its steps stays within XLA's buffers. Throws std::invalid_argument if it cannot.

#pragma once

#include <cstdint>
#include <string_view>

#include "chain.h"
#include "xla/ffi/api/ffi.h"

namespace bfc::ffi {

// The chain points into `steps` and `program`. Each step is checked as it is read.
Chain CheckChain(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                 std::string_view steps, xla::ffi::Span<const int64_t> program);

}  // namespace bfc::ffi
