// Convolutions and pooling, as problems for a back end. Like those in problems.h, they are plain
// pointers and sizes that ffi/ has checked. Images are float32, with their channels last.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "problems.h"

namespace bfc {

// The batch, as an axis whose window has one tap, and then three spatial axes.
constexpr int kImageAxes = 4;

// Tap t of output o reads position `o * stride + t * dilation - padding`. Input i lies at position
// `i * input_dilation`, and every other position is padding.
struct WindowAxis {
  int64_t inputs = 1, outputs = 1, taps = 1;
  int64_t stride = 1, dilation = 1, input_dilation = 1;
  int64_t padding = 0;  // may be negative
};

// Each group reads its own `channels` of x, and makes its own `columns` of the output. No size is
// zero.
struct Windows {
  WindowAxis axes[kImageAxes];
  int64_t groups = 1, channels = 1, columns = 1;
  const float* x = nullptr;  // [inputs..., groups * channels]
};

// `_fusion/passes/convolutions/activations.py` lists these in the same order.
enum class ImageActivation : int32_t { kNone, kRelu, kRelu6, kTanhGelu, kSilu, kGelu, kHardSwish };

// out = activation(sums * scale + bias + residual). Each array is optional.
struct Epilogue {
  const float *scale = nullptr, *bias = nullptr;  // [groups * columns]
  const float* residual = nullptr;                // shaped like out
  ImageActivation activation = ImageActivation::kNone;
};

// Where each weight lies, in elements. A stride is negative along an axis that is reversed.
struct WeightStrides {
  int64_t first = 0;
  int64_t taps[kImageAxes] = {};
  int64_t channel = 0, column = 0;  // columns are counted through all the groups
};

// Sums w times x over each window and its channels, with zeros for padding.
struct Convolution : Windows {
  Input w;  // float32, bfloat16 or float16
  WeightStrides strides;
  const float* gate = nullptr;  // [batch, groups * channels]; if present, it multiplies x
  Epilogue epilogue;
  float* out = nullptr;  // [outputs..., groups * columns]
};

// The weights are `matrix`, of which only the fields that describe weights are read, and
// `quantize_x`. The strides lead along its K, which they cover exactly, and that of a column is 0.
// With several groups, each has whole panels.
//
// `quantize_x` rounds each 32 channels of a pixel to int8. It needs no gate, and groups of weights
// that are whole blocks. Like an input dilation, it needs channels that are whole blocks of K.
struct QuantizedConvolution : Convolution {
  QuantizedProduct matrix;
};

// The gradient of a convolution's weights: out[tap, channel, column] sums g times x over the
// outputs. There is no input dilation.
struct WeightGradient : Windows {
  const float* g = nullptr;  // [outputs..., groups * columns]
  float* out = nullptr;      // [taps..., channels, groups * columns]
};

// The largest value in each window, where NaN wins. Each group has one channel and one column, and
// there is no dilation of the input.
struct MaxPool : Windows {
  float padding = 0;
  float* out = nullptr;  // [outputs..., groups]
};

// Adds each entry of g to the place of its window's largest value. Taps are visited in order, and
// the choice moves on to a tap unless the value that it holds is at least as large. Padding is
// -infinity, and what it is given is lost.
struct MaxPoolGradient : Windows {
  const float* g = nullptr;  // [outputs..., groups]
  float* out = nullptr;      // shaped like x
};

}  // namespace bfc
