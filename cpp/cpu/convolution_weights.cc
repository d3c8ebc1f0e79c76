#include "cpu/convolution_weights.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/arithmetic.h"
#include "cpu/memory.h"

namespace bfc::cpu {
namespace {

constexpr int64_t kLineBytes = 64, kWordBytes = kPanel * sizeof(uint32_t);

// An axis of the steps: taps along a spatial axis, or channels.
struct StepAxis {
  int64_t size, x_stride, w_stride;
};
using StepAxes = std::array<StepAxis, kImageAxes>;

void ListAlong(const StepAxes& axes, int64_t StepAxis::* stride, int64_t first,
               std::vector<int64_t>& offsets) {
  PerAxis sizes, strides;
  for (int a = 0; a < kImageAxes; ++a) sizes[a] = axes[a].size, strides[a] = axes[a].*stride;
  ListOffsets(sizes, strides, offsets);
  for (int64_t& offset : offsets) offset += first;
}

}  // namespace

void ConvolutionWeights::ListSteps(const Convolution& p, const Stager& stager, int64_t x_step,
                                   int64_t w_step) {
  StepAxes axes;
  for (int a = 1; a < kImageAxes; ++a) {
    axes[a - 1] = {p.axes[a].taps, stager.tap_strides()[a], p.strides.taps[a]};
  }
  axes.back() = {p.channels / x_step, x_step, p.strides.channel * w_step};
  int64_t x_first = 0, w_first = p.strides.first;
  for (auto& [size, x_stride, w_stride] : axes) {
    if (w_stride >= 0) continue;
    x_first += (size - 1) * x_stride, w_first += (size - 1) * w_stride;
    x_stride = -x_stride, w_stride = -w_stride;
  }
  // Axes of one entry go first, where they shorten no inner loop.
  std::stable_sort(axes.begin(), axes.end(), [](const StepAxis& a, const StepAxis& b) {
    return std::pair(a.size == 1, a.w_stride) > std::pair(b.size == 1, b.w_stride);
  });
  ListAlong(axes, &StepAxis::x_stride, x_first, x_offsets);
  ListAlong(axes, &StepAxis::w_stride, w_first, w_offsets_);
}

template <class RunStart>
void ConvolutionWeights::ListLines(int64_t runs, int64_t bytes, RunStart start) {
  fetches = runs * CeilDiv(bytes, kLineBytes);
  fetch_offsets.resize(fetches + kMaxStripSteps);
  int64_t* to = fetch_offsets.data();
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) *to++ = start(run) + at;
  }
}

FloatWeights::FloatWeights(const Convolution& p, const ConvolutionPlan& plan, const Stager& stager,
                           const WindowKernels& kernels)
    : p_(p), kernels_(kernels) {
  if (IsDepthwise(p)) combine = Combine::kOwnColumn;
  if (!p.w.data) combine = Combine::kLargest;
  multiply = kernels.multiply, strip_steps = plan.steps;
  ListSteps(p, stager, 1, 1);
  const int64_t bytes = ElementBytes(p.w.type);
  const int64_t columns = combine == Combine::kAllColumns ? plan.strips.At(0).count : 0;
  if (p.strides.column == 1) {
    ListLines(strip_steps, columns * bytes,
              [&](int64_t step) { return (w_offsets_[step] - w_offsets_[0]) * bytes; });
  } else {
    ListLines(columns, strip_steps * bytes,
              [&](int64_t i) { return i * p.strides.column * bytes; });
  }
}

void FloatWeights::Pack(int64_t step, int64_t steps, Range columns, float* to) const {
  if (!p_.w.data) return;
  const int64_t first = columns.first * p_.strides.column;
  kernels_.pack({p_.w, first, &w_offsets_[step], steps, p_.strides.column, columns.count}, to);
}

uintptr_t FloatWeights::Start(int64_t step, int64_t column) const {
  const int64_t element = w_offsets_[step] + column * p_.strides.column;
  return reinterpret_cast<uintptr_t>(p_.w.data) + element * ElementBytes(p_.w.type);
}

QuantizedWeights::QuantizedWeights(const QuantizedConvolution& p, const ConvolutionPlan& plan,
                                   const Stager& stager, const Kernels& kernels)
    : matrix_(p.matrix),
      step_depth_(matrix_.quantize_x ? kBlock : 1),
      lanes_(kernels.windows->lanes),
      pack_(matrix_.quantize_x ? kernels.quantized_windows->pack_codes
                               : kernels.quantized_windows->pack_floats) {
  const int64_t words = matrix_.quantize_x ? kRoundedBlockWords : 1;
  multiply = !matrix_.quantize_x ? kernels.windows->multiply
             : matrix_.zero_point || matrix_.offset.values.data
                 ? kernels.quantized_windows->multiply_rounded_with_offsets
                 : kernels.quantized_windows->multiply_rounded;
  strip_steps = plan.steps / words;
  ListSteps(p, stager, words, step_depth_);
  ListLines(CeilDiv(plan.strips.At(0).count, kPanel),
            CeilDiv(strip_steps * step_depth_, kBlock) * matrix_.bits * kWordBytes,
            [&](int64_t panel) { return panel * matrix_.words * kWordBytes; });
}

void QuantizedWeights::Pack(int64_t step, int64_t steps, Range columns, float* to) const {
  const int64_t rows = matrix_.quantize_x ? kRoundedBlockRows : 1, in_block = kBlock / step_depth_;
  // One phase of a transposed layer takes only some taps, and so has several runs of K.
  for (const int64_t end = step + steps; step < end;) {
    const int64_t k = w_offsets_[step];
    int64_t run = in_block;
    while (step + run < end && w_offsets_[step + run] == k + run * step_depth_) run += in_block;
    pack_({&matrix_, k, run * step_depth_, columns.first, columns.count}, to);
    step += run, to += run * rows * RoundUp(columns.count, lanes_);
  }
}

uintptr_t QuantizedWeights::Start(int64_t step, int64_t column) const {
  const int64_t word = column / kPanel * matrix_.words + w_offsets_[step] / kBlock * matrix_.bits;
  return reinterpret_cast<uintptr_t>(matrix_.w.data) + word * kWordBytes;
}

}  // namespace bfc::cpu
