// Decides how a convolution is cut into tasks, and how many threads share them.

#pragma once

#include <cstdint>

#include "cpu/boxes.h"

namespace bfc::cpu {

// Whether each column reads one channel of its own. Its lanes then run across the groups.
bool IsDepthwise(const Windows& p);

struct Range {
  int64_t first, count;
};

// Columns in strips of nearly equal numbers of vectors.
struct Strips {
  int64_t columns, lanes, count;
  Range At(int64_t strip) const;
  double Width() const;  // their mean number of vectors
};

// Those of one group, or of all if it is depthwise, with up to this many vectors.
Strips StripsOf(const Windows& p, int lanes, int vectors);

// The terms that plans are chosen by: what one step of a strip costs for these rows, in
// multiply-adds of vectors, and how many tasks' time passes until all threads have finished.
double StripCost(const Strips&, int64_t rows, const WindowKernels&);
double Rounds(int64_t tasks, int threads);

// A task is one strip of one group of one box. Tasks are numbered with the strips running fastest,
// so a thread stages a box once for the neighbours that it claims. Only `steps` decides the order
// of the additions, and that depends on the shapes alone.
struct ConvolutionPlan {
  PerAxis box;
  int64_t groups;  // 1 if it is depthwise
  Strips strips;
  int64_t steps;  // in one strip of weights
  int64_t tasks;
  int threads;
};

// The windows have no input dilation.
ConvolutionPlan PlanConvolution(const Windows& p, const WindowKernels&, int available);

// A task is one strip, for some channels of one group, summed over one slice of the boxes. Slices
// are added in order at the end. Neither they nor the boxes depend on the number of threads.
struct GradientPlan {
  PerAxis box;
  int64_t groups;
  Strips strips;
  int64_t channels, channel_tasks;  // in a task, and how many such cover a group's
  int64_t boxes, slices;
  int64_t tasks;
  int threads;
};

GradientPlan PlanWeightGradient(const Windows& p, const WindowKernels&, int available);

}  // namespace bfc::cpu
