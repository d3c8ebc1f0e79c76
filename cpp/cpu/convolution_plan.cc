#include "cpu/convolution_plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/arithmetic.h"
#include "cpu/threads.h"

namespace bfc::cpu {
namespace {

// A strip of weights stays in L1 while every pixel of a box passes by.
constexpr int64_t kStripBytes = 32 << 10;
// A box's sums and its staged inputs stay in L2. Larger boxes would gain nothing, since packing a
// strip takes only as long as multiplying it by kPackingInPixels pixels.
constexpr int64_t kMaxBoxPixels = 512, kMaxStagedBytes = 640 << 10;
constexpr int64_t kMaxDepthwiseStagedBytes = 128 << 10;
constexpr double kPackingInPixels = 8;
// What staging a vector and starting a task cost, in multiply-adds of vectors.
constexpr double kStagingCost = 4, kTaskCost = 2000;

// A task of a gradient keeps about this many rows of sums in L2.
constexpr int64_t kGradientRows = 640;
constexpr int64_t kLineFloats = 16;  // Its channels are whole cache lines.
// Slices are made until there are this many tasks, which gives 64 threads an even share. But each
// slice has sums of its own, which take memory, and as long to add up as a few dozen pixels.
constexpr int64_t kGradientTasks = 192, kFewestSlicePixels = 512, kMaxPartialBytes = 4 << 20;

int64_t Taps(const Windows& p) { return Volume(Each(p, &WindowAxis::taps)); }
int64_t Pixels(const Windows& p) { return Volume(Each(p, &WindowAxis::outputs)); }

int64_t StripSteps(const WindowKernels& kernels) {
  return Min(kMaxStripSteps, kStripBytes / (kernels.tile_vectors * kernels.lanes * sizeof(float)));
}

int ThreadsOf(const Windows& p, int available) {
  const double inputs =
      1.0 * StagedPixels(p, Each(p, &WindowAxis::outputs)) * p.groups * p.channels;
  const double outputs = 1.0 * Pixels(p) * p.groups * p.columns;
  return ThreadsFor(available, sizeof(float) * (inputs + outputs), outputs * Taps(p) * p.channels);
}

// The largest box of up to `pixels` that is one run of the outputs, and that cuts its axis evenly.
PerAxis BoxOf(const Windows& p, int64_t pixels) {
  PerAxis box;
  for (int a = kImageAxes - 1; a >= 0; --a) {
    const int64_t outputs = p.axes[a].outputs;
    box[a] = CeilDiv(outputs, CeilDiv(outputs, Max(pixels, 1)));
    pixels /= outputs;
  }
  return box;
}

// Likewise, for a box whose staged pixels of `channels` take at most `bytes`, if any does.
PerAxis BoxWithin(const Windows& p, int64_t pixels, int64_t channels, int64_t bytes) {
  PerAxis box = BoxOf(p, pixels);
  while (Volume(box) > 1 && StagedPixels(p, box) * channels > bytes / int64_t{sizeof(float)}) {
    box = BoxOf(p, Volume(box) * 7 / 8);
  }
  return box;
}

}  // namespace

bool IsDepthwise(const Windows& p) { return p.channels == 1 && p.columns == 1; }

Range Strips::At(int64_t strip) const {
  const int64_t vectors = CeilDiv(columns, lanes), first = strip * vectors / count * lanes;
  return {first, Min((strip + 1) * vectors / count * lanes, columns) - first};
}

double Strips::Width() const { return 1.0 * CeilDiv(columns, lanes) / count; }

Strips StripsOf(const Windows& p, int lanes, int vectors) {
  const int64_t columns = IsDepthwise(p) ? p.groups : p.columns;
  return {columns, lanes, CeilDiv(CeilDiv(columns, lanes), vectors)};
}

// Narrow tiles load more for each multiplication, and one of a single vector waits for its sums.
double StripCost(const Strips& strips, int64_t rows, const WindowKernels& kernels) {
  return Max(rows, kernels.tile_rows) * std::max(strips.Width() + 0.3, 1.6);
}

// Threads never start quite together, which costs a part of a task.
double Rounds(int64_t tasks, int threads) {
  return CeilDiv(tasks, threads) + (threads > 1 ? 0.2 : 0);
}

ConvolutionPlan PlanConvolution(const Windows& p, const WindowKernels& kernels, int available) {
  const bool is_depthwise = IsDepthwise(p);
  const int64_t depth = Taps(p) * p.channels, most_steps = StripSteps(kernels);
  ConvolutionPlan plan = {};
  plan.groups = is_depthwise ? 1 : p.groups;
  // A short remainder would cost one more pass over the sums for little work.
  plan.steps = depth <= Min(most_steps * 3 / 2, kMaxStripSteps) ? depth : most_steps;
  const int threads = ThreadsOf(p, available);
  // Without a window, a box's inputs are usually read in place.
  const PerAxis largest =
      is_depthwise
          ? BoxWithin(p, kMaxBoxPixels, Min(p.groups, kernels.tile_vectors * kernels.lanes),
                      kMaxDepthwiseStagedBytes)
          : BoxWithin(p, kMaxBoxPixels, p.channels, kMaxStagedBytes * (Taps(p) > 1 ? 1 : 2));

  // Smaller boxes and narrower strips are slower, but they let more threads end together.
  double best = INFINITY;
  for (int vectors = kernels.tile_vectors; vectors > 0; vectors /= 2) {
    const Strips strips = StripsOf(p, kernels.lanes, vectors);
    const double width = strips.Width();
    const double staged_vectors = is_depthwise ? width : 1.0 * p.channels / kernels.lanes;
    for (PerAxis box = largest;; box = BoxOf(p, Volume(box) * 7 / 8)) {
      const int64_t pixels = Volume(box), tasks = CountBoxes(p, box) * plan.groups * strips.count;
      const double cost = kTaskCost + kStagingCost * StagedPixels(p, box) * staged_vectors +
                          depth * (StripCost(strips, pixels, kernels) + kPackingInPixels * width);
      const double time = cost * Rounds(tasks, threads);
      if (time < best) best = time, plan.box = box, plan.strips = strips, plan.tasks = tasks;
      if (pixels <= kernels.tile_rows || tasks >= 16 * threads) break;
    }
  }
  plan.threads = Min(threads, plan.tasks);
  return plan;
}

GradientPlan PlanWeightGradient(const Windows& p, const WindowKernels& kernels, int available) {
  const bool is_depthwise = IsDepthwise(p);
  GradientPlan plan = {};
  plan.groups = is_depthwise ? 1 : p.groups;
  plan.strips = StripsOf(p, kernels.lanes, kernels.tile_vectors);
  plan.channels =
      Min(p.channels, Max(kGradientRows / Taps(p) / kLineFloats * kLineFloats, kLineFloats));
  plan.channel_tasks = CeilDiv(p.channels, plan.channels);
  plan.box = BoxWithin(p, Min(StripSteps(kernels) * 5 / 4, kMaxStripSteps),
                       is_depthwise ? plan.strips.At(0).count : plan.channels, kMaxStagedBytes / 2);
  plan.boxes = CountBoxes(p, plan.box);
  const int64_t in_slice = plan.groups * plan.channel_tasks * plan.strips.count;
  const int64_t bytes = Taps(p) * p.channels * p.groups * p.columns * sizeof(float);
  const int64_t most = std::min({CeilDiv(kGradientTasks, in_slice), Pixels(p) / kFewestSlicePixels,
                                 kMaxPartialBytes / bytes, plan.boxes});
  // An even number shares well between two threads.
  plan.slices = Max(most - most % 2, 1);
  plan.tasks = plan.slices * in_slice;
  // Fewer channels in a task change no sum, but g is then packed more often.
  const int threads = ThreadsOf(p, available);
  while (plan.tasks < 2 * threads && plan.channels > kLineFloats) {
    plan.channels = RoundUp(plan.channels / 2, kLineFloats);
    plan.tasks /= plan.channel_tasks, plan.channel_tasks = CeilDiv(p.channels, plan.channels);
    plan.tasks *= plan.channel_tasks;
  }
  plan.threads = Min(threads, plan.tasks);
  return plan;
}

}  // namespace bfc::cpu
