// Checks XLA's buffers and turns them into the problems that kernels solve. Every back end uses
// these. Each function throws std::invalid_argument, naming the operand, if it cannot.
//
// An optional operand that is absent arrives as an empty vector.

#pragma once

#include <cstdint>
#include <stdexcept>

#include "problems.h"
#include "xla/ffi/api/ffi.h"

namespace bfc::ffi {

using Buffer = xla::ffi::AnyBuffer;
using Result = xla::ffi::Result<Buffer>;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

xla::ffi::DataType XlaType(Type type);

DenseProduct CheckDense(Buffer x, Buffer w, Buffer index, Buffer bias, Result out, bool transpose_w,
                        int32_t activation);

InterleavedProduct CheckInterleaved(Buffer x, Buffer w, Buffer index, Result out, int64_t heads,
                                    bool transpose_w);

ScaledProduct CheckScaled(Buffer x, Buffer codes, Buffer index, Buffer scale_row, Buffer scale,
                          Buffer zero_point, Result out, int32_t bits, bool unsigned_codes,
                          bool transpose_w);

Int8Product CheckInt8(Buffer x, Buffer w, Buffer index, Buffer bias, Buffer scale, Result out,
                      bool transpose_w, int32_t activation, int32_t rounding);

ZeroPointProduct CheckZeroPoints(Buffer x, Buffer w, Buffer index, Buffer bias, Buffer scale,
                                 Buffer x_zero_point, Buffer w_zero_point, Buffer out_zero_point,
                                 Result out, bool transpose_w, int32_t activation,
                                 int32_t rounding);

QuantizedProduct CheckQuantized(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                Buffer index, Buffer bias, Result out, int32_t bits,
                                int64_t group_size, bool sum_over_n, bool quantize_x,
                                int32_t activation);

QuantizedProductV2 CheckQuantizedV2(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                    Buffer offset, Buffer block_scale, Buffer block_offset,
                                    Buffer exponent, Buffer index, Buffer bias, Result out,
                                    int32_t packing, xla::ffi::Span<const int8_t> table,
                                    bool unsigned_codes, int64_t group_size, bool sum_over_n,
                                    bool quantize_x, int32_t activation);

QuantizedProductV2 CheckQuantizedRows(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                      Buffer offset, Buffer block_scale, Buffer block_offset,
                                      Buffer exponent, Buffer index, Buffer bias, Result out,
                                      int32_t packing, xla::ffi::Span<const int8_t> table,
                                      bool unsigned_codes, int64_t group_size, int32_t activation);

Channelwise CheckBiasAdd(Buffer x, Buffer bias, Result out, int32_t activation);

Channelwise CheckAxpy(Buffer x, Buffer y, Buffer scale, Result out, int32_t activation);

ChannelSum CheckBiasGrad(Buffer g, Result sums);

ChannelSum CheckAxpyGrad(Buffer g, Buffer x, Buffer scale, Result sums, Result dx);

RowUpdate CheckSetRows(Buffer array, Buffer index, Buffer values, Result out);

}  // namespace bfc::ffi
