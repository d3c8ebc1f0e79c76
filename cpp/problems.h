// What a kernel is asked to do: plain pointers and sizes, the same for every back end.
// All arrays are dense and row-major. The handlers in ffi/ have checked them.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "formats/packings.h"

namespace bfc {

enum class Type { kF32, kF64, kBF16, kF16, kI8, kI32, kU8 };

// Exported programs hold these codes.
enum class Activation : int32_t { kNone, kRelu, kRelu6, kGelu, kSilu };
enum class Rounding : int32_t { kHalfEven, kTowardZero, kHalfAway };

struct Input {
  const void* data = nullptr;  // null for an optional operand that is absent
  Type type = Type::kF32;
};

struct Output {
  void* data = nullptr;
  Type type = Type::kF32;
};

// For each group g: out[g] = activation(x[g % x_groups] . w[index ? index[g] : g] + bias).
// An index follows jax.numpy: a negative one has `stack` added, and then it is clamped.
// Sums are kept in float64 if the result is float64, and otherwise in float32.
struct Product {
  int64_t groups = 1, rows = 0, depth = 0, columns = 0;
  int64_t x_groups = 1, stack = 1;
  Input x;  // [x_groups, rows, depth]
  Input w;  // [stack, depth, columns], or [stack, columns, depth] if transpose_w
  bool transpose_w = false;
  const int32_t* index = nullptr;  // [groups]
  Input bias;                      // [columns]
  Activation activation = Activation::kNone;
  Output out;  // [groups, rows, columns]
};

// x and bias have any float type, and w any float type or int8. None is float64 unless out is.
struct DenseProduct : Product {};

// The matrices of `heads` groups in a row are interleaved, as in attention's key-value cache: w is
// [stack, depth, heads, columns], or [stack, columns, heads, depth] if transpose_w. Group g takes
// head g % heads of entry g / heads, or of entry index[g / heads]. x and out are float32, and w is
// float32, bfloat16, float16 or int8. There is no bias and no activation.
struct InterleavedProduct : Product {
  int64_t heads = 1;
};

// Weights as other libraries quantize them. w holds integer codes in the order of a dense matrix,
// whose stored rows have `width` codes: depth if transpose_w, and otherwise columns. In group g,
// code j of stored row i stands for (code - zero_point[r][c]) * scale[r][c], where r is
// scale_row[g][i], clamped, and c is j / (width / scale_columns). x and out are floats of up to 32
// bits. There is no bias and no activation.
struct ScaledProduct : Product {
  int bits = 8;  // or 4: then a byte holds two codes, the first in its low half, and width is even
  bool unsigned_codes = false;
  int64_t scale_rows = 1, scale_columns = 1;
  const int32_t* scale_row = nullptr;  // [groups, stored rows]
  Input scale, zero_point;             // floats of up to 32 bits, or int8; the latter is optional
};

// x and w are int8, and the sums int32. Without a scale the result is int32; with one it is int8,
// float32, bfloat16 or float16. The bias is int32, or float32 if there is a scale. The activation
// is none, relu or (for a float result) relu6.
struct Int8Product : Product {
  const float* scale = nullptr;  // [columns]
  Rounding rounding = Rounding::kHalfEven;
};

// The sums are of (x - x_zero_point) (w - w_zero_point), and wrap around if int32 cannot hold them.
// Each of x and w is int8 or uint8, and with a scale the result may be uint8 too. A null zero point
// counts as 0, except that an int8 result without one stops at -127.
struct ZeroPointProduct : Int8Product {
  const int32_t* x_zero_point = nullptr;    // [x_groups, rows]
  const int32_t* w_zero_point = nullptr;    // [groups, columns]
  const int32_t* out_zero_point = nullptr;  // [columns]; clamped to the result's range, and added
};

// A power of two is a byte e that stands for 2^(e - 127), except that 0 is zero and 255 is NaN.
enum class ScaleType { kF32, kF16, kBF16, kPowerOfTwo, kI8 };

struct Scales {
  const void* data = nullptr;
  ScaleType type = ScaleType::kF32;
};

// A number for each output and group: the product of an entry of each array that is present.
struct PerGroup {
  Scales values;  // [stack, panels, scale_groups, kPanel]
  Scales block;   // [stack, panels, supergroups, kPanel]; present if the values are int8
};

// w holds codes, as 32-bit words [stack, panels, words, kPanel], of a matrix with N outputs and K
// inputs. A weight is (value(code) + value_bias - zero_point) * scale + offset, times 2^exponent.
// Forward, depth is K and columns is N, and transpose_w is set. For the gradient of x, depth is N
// and columns is K. x, bias and out are float32, bfloat16 or float16.
//
// Format version 1 has kBytePacking or kNibblePacking, groups of whole blocks, float32 scales and
// perhaps zero points.
struct QuantizedProduct : Product {
  int packing = kBytePacking, bits = 8;
  int8_t table[16] = {};
  int64_t panels = 0, words = 0, scale_groups = 0, supergroups = 0;
  int64_t group_size = kBlock;  // at least the padded K if there is one group
  PerGroup scale, offset;
  const int8_t* zero_point = nullptr;  // shaped like the scales; never with an offset or a table
  float value_bias = 0;                // only with an offset
  const uint8_t* exponent = nullptr;   // kPanel powers of two for each panel
  int64_t exponent_stride = 0;
  bool quantize_x = false;  // round x to int8 in blocks first; forward only
  // With quantize_x and groups longer than a block: x has one step for each group, not each block.
  bool x_by_group = false;
};

// One in any format of version 2, which not every back end has kernels for.
struct QuantizedProductV2 : QuantizedProduct {};

// The full-sized arrays of a channelwise op are [groups, outer, channels, inner], and the
// per-channel ones are [groups, channels] in the wide type: float64 if x or g is, else float32.
struct ChannelView {
  int64_t groups = 1, outer = 1, channels = 1, inner = 1;
};

// out = activation(x + values), or with y, activation(values * x + y).
// y has x's type. out has x's type or the wide type, and may be x itself.
struct Channelwise : ChannelView {
  Input x, y;
  const void* values = nullptr;
  Activation activation = Activation::kNone;
  Output out;
};

// sums = the sum of g, or of g * x, over outer and inner. With a scale, also dx = g * scale.
// dx has x's type. g has x's type or the wide type.
struct ChannelSum : ChannelView {
  Input g, x;
  const void* scale = nullptr;
  void* sums = nullptr;
  void* dx = nullptr;
};

// out = array, and then out[index[i]] = values[i] for each i in turn. An index that is negative or
// too large is skipped. `out` is usually `array` itself, and then nothing else is touched.
struct RowUpdate {
  int64_t rows = 0, row_bytes = 0, count = 0;
  const void* array = nullptr;     // [rows, row_bytes]
  const int32_t* index = nullptr;  // [count]
  const void* values = nullptr;    // [count, row_bytes]
  void* out = nullptr;
};

}  // namespace bfc
