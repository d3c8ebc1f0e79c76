// Checks the calls for convolutions and pooling, as arguments.h does the others.
//
// Images are float32 [batch, spatial..., channels], with one to three spatial axes. `windows` has
// five numbers for each of those: taps, stride, dilation, input dilation and padding.

#pragma once

#include "convolution.h"
#include "ffi/arguments.h"

namespace bfc::ffi {

using Numbers = xla::ffi::Span<const int64_t>;

// w may have any shape. `w_strides` are the fields of `WeightStrides`, for its spatial axes alone.
Convolution CheckConvolution(Buffer x, Buffer w, Buffer scale, Buffer bias, Buffer residual,
                             Buffer gate, Result out, Numbers windows, Numbers w_strides,
                             int64_t groups, int32_t activation);

// The weights' arrays and attributes are those of `CheckQuantizedV2`, for one matrix. Codes may
// also be the words of version 1.
QuantizedConvolution CheckQuantizedConvolution(
    Buffer x, Buffer codes, Buffer w_scale, Buffer zero_point, Buffer offset, Buffer block_scale,
    Buffer block_offset, Buffer exponent, Buffer scale, Buffer bias, Buffer residual, Buffer gate,
    Result out, Numbers windows, Numbers w_strides, int64_t groups, int32_t activation,
    int32_t packing, xla::ffi::Span<const int8_t> table, bool unsigned_codes, int64_t group_size,
    bool quantize_x);

WeightGradient CheckWeightGradient(Buffer x, Buffer g, Result out, Numbers windows, int64_t groups);

MaxPool CheckMaxPool(Buffer x, Result out, Numbers windows, float padding);

MaxPoolGradient CheckMaxPoolGradient(Buffer x, Buffer g, Result out, Numbers windows);

}  // namespace bfc::ffi
