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
#include "strided_product.h"

namespace bfc {

// Weights that later steps will read, in that order. They are only prefetched.
struct ReadAhead {
  static constexpr int kMost = 4;
  struct {
    uintptr_t begin, end;
  } ranges[kMost] = {};
};

struct Chain;

// Steps, usually a loop, in which no row of any array depends on another. Each thread runs all of
// them on rows of its own, and waits for no other.
struct SplitRows {
  int64_t rows;
  int most_shares;
  int most_threads;  // With more, it is faster to share out each step.
  // The steps for some of the rows, with temporaries of their own. Any thread may call it.
  std::function<Chain(int64_t begin, int64_t end)> share;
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
    SplitRows,
    StridedProduct,
    WeightGradient,
    ZeroPointProduct>;
// clang-format on

struct Chain {
  // The problems of the next step, which may run side by side, and none after the last step. Call
  // it only when the step before has run: that may have computed where these lie.
  std::function<const std::vector<ChainProblem>&()> next;
  void* arena = nullptr;  // holds the values that pass between the steps
  int64_t arena_bytes = 0;
  bool is_brief = false;  // It would be over before another thread had woken.
};

}  // namespace bfc
