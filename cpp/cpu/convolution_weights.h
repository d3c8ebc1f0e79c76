// The right side of a convolution's product, in each format: the order of its steps, and how a
// strip of it is packed and prefetched.

#pragma once

#include <cstdint>
#include <vector>

#include "cpu/convolution_plan.h"
#include "cpu/kernel_table.h"

namespace bfc::cpu {

class ConvolutionWeights {
 public:
  virtual void Pack(int64_t step, int64_t steps, Range columns, float* to) const = 0;
  // Where a strip starts in memory. `fetch_offsets` lead from there to its lines.
  virtual uintptr_t Start(int64_t step, int64_t column) const = 0;

  // These are as in `GatheredProduct`.
  Combine combine = Combine::kAllColumns;
  void (*multiply)(const GatheredProduct&) = nullptr;
  std::vector<int64_t> x_offsets;  // for each step
  std::vector<int64_t> fetch_offsets;
  int64_t fetches = 0;
  int64_t strip_steps = 0;

 protected:
  ~ConvolutionWeights() = default;
  // Steps follow the order in which the weights are stored, so that packing reads whole runs. Each
  // takes `x_step` channels of x, and `w_step` of the weights.
  void ListSteps(const Convolution&, const Stager&, int64_t x_step, int64_t w_step);
  // Lists the lines of `runs` runs of `bytes`, which start at `start(run)`.
  template <class RunStart>
  void ListLines(int64_t runs, int64_t bytes, RunStart start);

  std::vector<int64_t> w_offsets_;  // for each step
};

// Without weights, the steps take the largest value.
class FloatWeights final : public ConvolutionWeights {
 public:
  FloatWeights(const Convolution&, const ConvolutionPlan&, const Stager&, const WindowKernels&);
  void Pack(int64_t step, int64_t steps, Range columns, float* to) const override;
  uintptr_t Start(int64_t step, int64_t column) const override;

 private:
  const Convolution& p_;
  const WindowKernels& kernels_;
};

// With `quantize_x`, x has been rounded, and the convolution's channels are its words.
class QuantizedWeights final : public ConvolutionWeights {
 public:
  QuantizedWeights(const QuantizedConvolution&, const ConvolutionPlan&, const Stager&,
                   const Kernels&);
  void Pack(int64_t step, int64_t steps, Range columns, float* to) const override;
  uintptr_t Start(int64_t step, int64_t column) const override;

 private:
  const QuantizedProduct& matrix_;
  const int64_t step_depth_, lanes_;
  void (*const pack_)(const QuantizedStrip&, float*);
};

}  // namespace bfc::cpu
