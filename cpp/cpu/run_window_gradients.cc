// Shares among threads the gradients that are no convolutions themselves: those of a convolution's
// weights, and of max pooling.

#include <algorithm>
#include <vector>

#include "cpu/arithmetic.h"
#include "cpu/convolution_plan.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// The rows of its product are taps and channels, and its steps are the pixels of a box.
class GradientJob {
 public:
  GradientJob(const WeightGradient& p, const GradientPlan& plan, const WindowKernels& kernels)
      : p_(p),
        plan_(plan),
        kernels_(kernels),
        strip_floats_(kernels.tile_vectors * kernels.lanes),
        stager_(p, plan.box, {IsDepthwise(p) ? strip_floats_ : plan.channels, IsDepthwise(p)},
                kernels),
        g_strides_(DenseStrides(Each(p, &WindowAxis::outputs), p.groups * p.columns)) {}

  // Writes the task's part of its slice's sums, which are shaped like the result.
  void RunTask(int64_t task, int64_t slice, float* out) const {
    const Range own = plan_.strips.At(task % plan_.strips.count);
    const int64_t part = task / plan_.strips.count, group = part / plan_.channel_tasks;
    const int64_t channel = part % plan_.channel_tasks * plan_.channels;
    const int64_t channels = Min(plan_.channels, p_.channels - channel);
    const int64_t column = group * p_.columns + own.first, width = p_.groups * p_.columns;
    const Range read = IsDepthwise(p_) ? own : Range{group * p_.channels + channel, channels};

    thread_local std::vector<int64_t> x_rows, out_rows, x_steps, g_steps;
    const auto taps_then_channels = [](const PerAxis& taps, int64_t last) {
      return PerAxis{taps[1], taps[2], taps[3], last};
    };
    const PerAxis taps = Each(p_, &WindowAxis::taps), rows = taps_then_channels(taps, channels);
    ListOffsets(rows, taps_then_channels(stager_.tap_strides(), 1), x_rows);
    ListOffsets(rows, taps_then_channels(DenseStrides(taps, p_.channels * width), width), out_rows);
    const Destination to = {{}, out + channel * width + column, out_rows.data()};

    thread_local Scratch scratch;
    const int64_t sums_floats = (Volume(rows) + kernels_.tile_rows) * strip_floats_;
    float* const packed = reinterpret_cast<float*>(scratch.Reserve(
        (kMaxStripSteps * strip_floats_ + stager_.floats() + sums_floats) * sizeof(float)));
    float* const staged = packed + kMaxStripSteps * strip_floats_;

    static constexpr int64_t kNoFetches[kMaxStripSteps] = {};
    const int64_t begin = slice * plan_.boxes / plan_.slices;
    const int64_t end = (slice + 1) * plan_.boxes / plan_.slices;
    PerAxis sizes = {};
    for (int64_t number = begin; number < end; ++number) {
      const Box box = BoxAt(p_, plan_.box, number);
      if (box.sizes != sizes) {
        ListOffsets(sizes = box.sizes, stager_.pixel_strides(), x_steps);
        ListOffsets(sizes, g_strides_, g_steps);
      }
      const float* const x = stager_.Read(box, read.first, read.count, staged);
      kernels_.pack({{p_.g, Type::kF32},
                     Dot(box.first, g_strides_) + column,
                     g_steps.data(),
                     Volume(sizes),
                     1,
                     own.count},
                    packed);
      kernels_.multiply({IsDepthwise(p_) ? Combine::kOwnColumn : Combine::kAllColumns, x,
                         x_rows.data(), x_steps.data(), Volume(rows), Volume(sizes), own.count,
                         packed, staged + stager_.floats(), number == begin,
                         number + 1 == end ? &to : nullptr, reinterpret_cast<uintptr_t>(packed),
                         kNoFetches, 0});
    }
  }

 private:
  const WeightGradient& p_;
  const GradientPlan& plan_;
  const WindowKernels& kernels_;
  const int64_t strip_floats_;
  const Stager stager_;
  const PerAxis g_strides_;
};

// Writes the offset of each tap of an output's window, or -1 where that is padding.
void ListTaps(const Windows& p, const PerAxis& output, const PerAxis& strides, int64_t* to) {
  const auto along = [&](int a, int64_t tap, int64_t so_far) {
    const WindowAxis& axis = p.axes[a];
    const int64_t at = output[a] * axis.stride + tap * axis.dilation - axis.padding;
    return so_far < 0 || at < 0 || at >= axis.inputs ? -1 : so_far + at * strides[a];
  };
  for (int64_t i = 0; i < p.axes[1].taps; ++i) {
    for (int64_t j = 0; j < p.axes[2].taps; ++j) {
      const int64_t line = along(2, j, along(1, i, 0));
      for (int64_t k = 0; k < p.axes[3].taps; ++k) *to++ = along(3, k, line);
    }
  }
}

}  // namespace

void Run(const WeightGradient& p, const Kernels& kernels, Pool& pool) {
  const GradientPlan plan = PlanWeightGradient(p, *kernels.windows, pool.size());
  const GradientJob job(p, plan, *kernels.windows);
  const int64_t size = Volume(Each(p, &WindowAxis::taps)) * p.channels * p.groups * p.columns;
  const int64_t in_slice = plan.tasks / plan.slices;
  PrepareOutput(p.out, size * sizeof(float));
  // The first slice's sums go straight to the result.
  thread_local Scratch scratch;
  float* const later =
      reinterpret_cast<float*>(scratch.Reserve((plan.slices - 1) * size * sizeof(float)));
  ParallelFor(pool, plan.threads, plan.tasks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t slice = task / in_slice;
      job.RunTask(task % in_slice, slice, slice ? later + (slice - 1) * size : p.out);
    }
  });
  if (plan.slices == 1) return;
  constexpr int64_t kPiece = 1024;
  const int threads = ThreadsFor(pool.size(), plan.slices * size * sizeof(float));
  ParallelFor(pool, threads, CeilDiv(size, kPiece), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPiece; first < Min(end * kPiece, size); first += kPiece) {
      for (int64_t slice = 1; slice < plan.slices; ++slice) {
        const float* const from = later + (slice - 1) * size;
        for (int64_t i = first, last = Min(first + kPiece, size); i < last; ++i)
          p.out[i] += from[i];
      }
    }
  });
}

// Windows may overlap, so a task has some channels of a whole image to itself.
void Run(const MaxPoolGradient& p, const Kernels& kernels, Pool& pool) {
  constexpr int64_t kChannels = 64;
  const PerAxis inputs = Each(p, &WindowAxis::inputs), outputs = Each(p, &WindowAxis::outputs);
  const PerAxis x_strides = DenseStrides(inputs, p.groups);
  const int64_t bytes = inputs[0] * x_strides[0] * sizeof(float);
  const int64_t parts = CeilDiv(p.groups, kChannels), pixels = Volume(outputs) / outputs[0];
  const int64_t taps = Volume(Each(p, &WindowAxis::taps));
  PrepareOutput(p.out, bytes);
  const auto run = [&](int64_t task) {
    const int64_t image = task / parts, channel = task % parts * kChannels;
    const int64_t channels = Min(kChannels, p.groups - channel);
    const int64_t first = image * x_strides[0] + channel;
    const int64_t run_floats = parts == 1 ? x_strides[0] : channels;
    for (int64_t at = 0; at < x_strides[0]; at += Max(p.groups, run_floats)) {
      std::fill_n(p.out + first + at, run_floats, 0.f);
    }
    std::vector<int64_t> offsets(taps);
    const float* g = p.g + image * pixels * p.groups + channel;
    for (int64_t i = 0; i < outputs[1]; ++i) {
      for (int64_t j = 0; j < outputs[2]; ++j) {
        for (int64_t k = 0; k < outputs[3]; ++k, g += p.groups) {
          ListTaps(p, {image, i, j, k}, x_strides, offsets.data());
          kernels.windows->route_to_largest(
              {p.x + first, g, p.out + first, offsets.data(), taps, channels});
        }
      }
    }
  };
  ParallelFor(pool, ThreadsFor(pool.size(), 3.0 * bytes), inputs[0] * parts,
              [&](int64_t begin, int64_t end) {
                for (int64_t task = begin; task < end; ++task) run(task);
              });
}

}  // namespace bfc::cpu
