// Winograd's F(2 x 2, 3 x 3), for plain 3 x 3 layers with many channels.
//
// A square of 2 x 2 outputs reads 4 x 4 inputs. Sums and differences turn those inputs, and each
// channel's nine weights, into 16 points each. One product over the channels for each point then
// does the work of 36. Its constants are 1 and 1/2, so it rounds about as much as the plain sum
// does, and no output depends on an input outside its window. Larger squares have neither virtue.

#pragma once

#include "cpu/convolution_plan.h"
#include "cpu/kernel_table.h"
#include "cpu/threads.h"

namespace bfc::cpu {

// It depends on the shapes alone.
bool SuitsWinograd(const Convolution& p);

// A task is one strip of one block of squares, with the strips running fastest.
struct WinogradPlan {
  int64_t squares;  // in a block
  Strips strips;
  int64_t tasks;
  int threads;
};

WinogradPlan PlanWinograd(const Windows& p, const WindowKernels&, int available);

// The weights are `matrix`, if there is one. Returns false if the plain sums must be run instead:
// if a mask hides a tap, or if a sum was not finite, since differences turn an infinity into NaN.
bool RunWinograd(const Convolution& p, const QuantizedProduct* matrix, const Kernels&, Pool&);

}  // namespace bfc::cpu
