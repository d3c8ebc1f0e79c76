// Boxes of an image's outputs, and the inputs that their windows read.

#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/window_kernels.h"

namespace bfc::cpu {

using PerAxis = std::array<int64_t, kImageAxes>;

int64_t Volume(const PerAxis& sizes);
// One field of each axis, such as `&WindowAxis::outputs`.
PerAxis Each(const Windows& p, int64_t WindowAxis::* field);
// The strides of a dense image whose pixels are `pitch` apart.
PerAxis DenseStrides(const PerAxis& sizes, int64_t pitch);
int64_t Dot(const PerAxis& a, const PerAxis& b);
// Sets `offsets` to that of each entry of a grid, with the last axis running fastest.
void ListOffsets(const PerAxis& sizes, const PerAxis& strides, std::vector<int64_t>& offsets);

struct Box {
  PerAxis first, sizes;
};

// How many boxes of at most `largest` cover the outputs, and one of those.
int64_t CountBoxes(const Windows& p, const PerAxis& largest);
Box BoxAt(const Windows& p, const PerAxis& largest, int64_t number);

// For rows that lie at `offsets` from element `first` of the output, from this column on.
Destination DestinationOf(const Convolution& p, int64_t first, int64_t column,
                          const int64_t* offsets);

// The pixels that staging a box of these sizes copies.
int64_t StagedPixels(const Windows& p, const PerAxis& sizes);

// Gives kernels the inputs of any box at fixed strides. Where there is padding or a gate, that
// takes a copy of the box's inputs, so that no kernel has to test for an edge.
class Stager {
 public:
  struct Request {
    int64_t channels;  // the most that a box will be asked for
    bool reads_vectors = false;
    float padding = 0;
    const float* gate = nullptr;
  };

  // The windows have no input dilation, and outlive this.
  Stager(const Windows& p, const PerAxis& largest, Request, const WindowKernels&);

  // What `Read` needs as `room`.
  int64_t floats() const { return floats_; }
  // From the pointer that `Read` returns to a pixel's first tap, and from there to each other tap.
  const PerAxis& pixel_strides() const { return pixel_strides_; }
  const PerAxis& tap_strides() const { return tap_strides_; }

  const float* Read(const Box& box, int64_t channel, int64_t channels, float* room) const;

 private:
  const Windows& p_;
  const PerAxis largest_;
  const Request request_;
  const WindowKernels& kernels_;
  PerAxis x_strides_, staged_strides_ = {}, pixel_strides_, tap_strides_;
  int64_t floats_ = 0;  // zero if x is read in place
};

}  // namespace bfc::cpu
