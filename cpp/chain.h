// A chain: many steps of a model in one call, so that no step waits for XLA's runtime.

#pragma once

#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "attention.h"
#include "convolution.h"
#include "problems.h"
#include "row_program.h"

namespace bfc {

// Weights that later steps will read, in that order. They are only prefetched.
struct ReadAhead {
  static constexpr int kMost = 4;
  struct {
    uintptr_t begin, end;
  } ranges[kMost] = {};
};

// A target joins chains if its problem is one of these.
// clang-format off
using ChainProblem = std::variant<
    Attention,
    AttentionGradient,
    Convolution,
    DenseProduct,
    Int8Product,
    InterleavedProduct,
    MaxPool,
    MaxPoolGradient,
    QuantizedConvolution,
    QuantizedProduct,
    ReadAhead,
    RowProgram,
    RowUpdate,
    ScaledProduct,
    WeightGradient,
    ZeroPointProduct>;
// clang-format on

struct Chain {
  // Appends the problems of the next step, which may run side by side, and none after the last
  // step. Call it only when the step before has run: that may have computed where these lie.
  std::function<void(std::vector<ChainProblem>&)> next;
  void* arena = nullptr;  // holds the values that pass between the steps
  int64_t arena_bytes = 0;
};

}  // namespace bfc
