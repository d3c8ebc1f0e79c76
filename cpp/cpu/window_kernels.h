// The single-threaded pieces of a convolution that each instruction set provides.
//
// A convolution is a product whose left side is gathered: its entry for a row and a step lies at
// `x + row_offsets[row] + step_offsets[step]`. Forward, the rows are pixels and the steps are taps
// and channels. For the gradient of the weights they change places. So no patch is ever stored.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "convolution.h"

namespace bfc::cpu {

// The most steps in one strip. A tile prefetches a line for every kStepsForEachFetch of them.
constexpr int kMaxStripSteps = 256, kStepsForEachFetch = 2;

// A line of pixels to copy into a staged box, between `before` and `after` pixels of padding.
struct PixelLine {
  const float* from;
  int64_t stride, before, count, after;
  int64_t channels;
  const float* gate;  // if present, it multiplies each pixel's channels
  float padding;
  float* to;
  int64_t pitch;  // Writing may go up to a vector past a pixel, or past the line.
};

// Part of the right side of the product: entry [step, column] is `first + step_offsets[step] +
// column * column_stride`. Packed, it is float32 `[steps, vectors]`, with zeros beyond `columns`.
struct Strip {
  Input from;
  int64_t first;
  const int64_t* step_offsets;
  int64_t steps, column_stride, columns;
};

// Where a strip's finished rows go: to `out + out_offsets[row]`. The epilogue's arrays start at the
// strip's first column, as `out` does.
struct Destination {
  Epilogue epilogue;
  float* out;
  const int64_t* out_offsets;
};

enum class Combine {
  kAllColumns,  // A step multiplies one word of x by every column's weight.
  kOwnColumn,   // Each column has its own channel of x, and x is readable up to a whole vector.
  kLargest,     // Likewise, but it keeps the largest value, and has no weights.
};

// All the rows of a block, by one packed strip.
struct GatheredProduct {
  Combine combine;
  const float* x;
  const int64_t *row_offsets, *step_offsets;
  int64_t rows, steps, columns;
  const float* strip;
  float* sums;                     // [rows, whole vectors of columns]
  bool is_first;                   // Otherwise it adds to `sums`.
  const Destination* destination;  // if these are the last steps
  // The lines at `upcoming + fetch_offsets[i]` are prefetched meanwhile. The list goes on, with any
  // harmless offsets, for kMaxStripSteps entries after `fetches`.
  uintptr_t upcoming;
  const int64_t* fetch_offsets;
  int64_t fetches;
};

// One window of a `MaxPoolGradient`, for some channels. The offsets are of its taps in x and out,
// and negative for padding.
struct PoolWindow {
  const float *x, *g;
  float* out;
  const int64_t* tap_offsets;
  int64_t taps, channels;
};

struct WindowKernels {
  int lanes;
  int tile_rows, tile_vectors;
  void (*stage)(const PixelLine&);
  void (*pack)(const Strip&, float* to);
  void (*multiply)(const GatheredProduct&);
  void (*route_to_largest)(const PoolWindow&);
};

// The packed weights of a 3 x 3 window, for some channels. Rows are `pitch` floats long, and the
// last three numbers count the rows from one tap or channel to the next.
struct PackedTaps {
  const float* first;
  int64_t channels, pitch;
  int64_t down, across, next_channel;
};

// winograd.h describes the method. Each array of 16 points has them `point_stride` floats apart.
struct WinogradKernels {
  // For a multiple of 16 channels, of 4 x 4 pixels.
  void (*inputs)(const float* const* pixels, int64_t channel, int64_t channels, float* to,
                 int64_t point_stride);
  // Each point gets a packed strip.
  void (*weights)(const PackedTaps&, float* to, int64_t point_stride);
  // The square's offset is negative for a pixel beyond the edge. Returns whether all is finite.
  bool (*finish)(const float* sums, int64_t point_stride, int64_t columns, const Destination&);
};

// Rounded to int8, each 32 channels of a pixel take this many words, and are one step. Words of
// zeros stand for zeros. A packed strip has a row for each word of codes, and two more.
constexpr int kRoundedBlockWords = 12, kRoundedBlockRows = 10;

// `k` is a multiple of 32, and `column` of the lanes.
struct QuantizedStrip {
  const QuantizedProduct* matrix;
  int64_t k, depth, column, columns;
};

// Their tiles are those of the same set's `WindowKernels`.
struct QuantizedWindowKernels {
  void (*pack_floats)(const QuantizedStrip&, float* to);
  void (*round)(const QuantizedProduct&, const float* x, int64_t blocks, float* to);
  void (*pack_codes)(const QuantizedStrip&, float* to);
  void (*multiply_rounded)(const GatheredProduct&);
  void (*multiply_rounded_with_offsets)(const GatheredProduct&);  // or with zero points
};

}  // namespace bfc::cpu
