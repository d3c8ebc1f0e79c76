// The part of plan_test for convolutions.

#pragma once

#include <algorithm>
#include <cstdio>

#include "cpu/arithmetic.h"
#include "cpu/convolution_plan.h"
#include "cpu/kernel_table.h"
#include "cpu/winograd.h"

namespace bfc::cpu {

// Returns how many layers of ResNet-50 and EfficientNet-B0 would leave many of `threads` idle.
// Tasks are nearly equal, so the busiest thread is the one with the most.
inline int CheckConvolutionPlans(const Kernels& kernels, int threads) {
  struct Layer {
    int64_t side, taps, stride, groups, channels, columns;
  };
  constexpr Layer kLayers[] = {
      {112, 7, 2, 1, 3, 64},    {56, 3, 1, 1, 64, 64},   {56, 1, 1, 1, 64, 256},
      {28, 3, 2, 1, 128, 128},  {28, 1, 1, 1, 512, 128}, {14, 3, 1, 1, 256, 256},
      {14, 1, 1, 1, 256, 1024}, {7, 3, 1, 1, 512, 512},  {7, 1, 1, 1, 2048, 512},
      {56, 3, 2, 96, 1, 1},     {14, 5, 1, 672, 1, 1}};
  const WindowKernels& windows = *kernels.windows;
  int failures = 0;
  for (const auto& [side, taps, stride, groups, channels, columns] : kLayers) {
    for (const int64_t images : {1, 16}) {
      Convolution p;
      p.groups = groups, p.channels = channels, p.columns = columns, p.axes[0] = {images, images};
      p.axes[2] = p.axes[3] = {side * stride, side, taps, stride, 1, 1, taps / 2};
      const auto check = [&](const char* name, const auto& plan, bool keeps_order, double most) {
        const double busiest = 1.0 * CeilDiv(plan.tasks, plan.threads) * threads / plan.tasks;
        if (keeps_order && busiest <= most) return;
        ++failures;
        std::printf(
            "FAILED: %s, %s of %ld images of %ld, %ld x %ld x %ld: %ld tasks, %.2f shares\n",
            kernels.name, name, long(images), long(p.axes[2].outputs), long(p.groups),
            long(p.channels), long(p.columns), long(plan.tasks), busiest);
      };
      // One image of a depthwise layer is too little work for so many threads.
      if (groups > 1 && images == 1) continue;
      const ConvolutionPlan plan = PlanConvolution(p, windows, threads);
      check("a layer", plan, plan.steps == PlanConvolution(p, windows, 1).steps, 1.34);
      if (SuitsWinograd(p)) check("Winograd", PlanWinograd(p, windows, threads), true, 1.34);
      if (images == 1) continue;
      const GradientPlan many = PlanWeightGradient(p, windows, threads);
      const GradientPlan one = PlanWeightGradient(p, windows, 1);
      // Its slices are fixed by the shapes, so its tasks fit the threads less well.
      check("a gradient", many, many.slices == one.slices && many.box == one.box, 2);
    }
  }
  return failures;
}

}  // namespace bfc::cpu
