// Runs every kind of problem in problems.h over its edge cases, against plain loops in float64.
// It knows no tile sizes and no back end: anything that solves problems in host memory can take it.

#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "attention.h"
#include "convolution.h"
#include "problems.h"
#include "row_program.h"
#include "strided_product.h"

namespace bfc::tests {

using Problem =
    std::variant<DenseProduct, Int8Product, ZeroPointProduct, QuantizedProduct, QuantizedProductV2,
                 Channelwise, ChannelSum, InterleavedProduct, ScaledProduct, RowUpdate, RowProgram,
                 Convolution, QuantizedConvolution, WeightGradient, MaxPool, MaxPoolGradient,
                 Attention, AttentionGradient, StridedProduct>;

struct Backend {
  std::string name;
  // Solves the problem, or returns false if this back end has no kernel for it.
  std::function<bool(const Problem&, int variant)> run;
  // Ways to run it, such as numbers of threads, that must all give the same bits.
  int variants = 1;
};

struct Options {
  // For a lighter sweep: a sample of the cases, and none with more multiply-adds or elements
  // than this. Sampling spares the few cases that stand alone, such as those for the conversions.
  int one_in = 1;
  unsigned seed = 0;  // Picks the sample. Any `one_in` seeds in a row cover every case.
  double max_work = INFINITY;
  // Prints each case before it runs, to show which one crashes.
  bool verbose = false;
};

// Prints what is wrong, and how many cases of each kind each back end ran. Returns true if nothing
// is wrong and each back end ran something.
bool Sweep(const std::vector<Backend>& backends, const Options& options = {});

}  // namespace bfc::tests
