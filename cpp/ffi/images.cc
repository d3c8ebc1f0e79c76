#include "ffi/images.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

namespace bfc::ffi {
namespace {

using xla::ffi::DataType;

// Within these, no position or offset can overflow.
constexpr int64_t kMaxWindowNumber = 1 << 24, kMaxDepth = INT32_MAX;
constexpr size_t kNumbersInWindow = 5;

float* Floats(const char* name, Buffer buffer, int64_t count) {
  if (buffer.element_type() != DataType::F32 ||
      static_cast<int64_t>(buffer.element_count()) != count) {
    throw std::invalid_argument(std::string(name) + " must hold " + std::to_string(count) + " f32");
  }
  return static_cast<float*>(buffer.untyped_data());
}

const float* OptionalFloats(const char* name, Buffer buffer, int64_t count) {
  return buffer.element_count() ? Floats(name, buffer, count) : nullptr;
}

// `out` is the image that the windows give, or its gradient. Returns its data.
float* CheckWindows(Windows& p, Buffer x, Buffer out, Numbers windows, int64_t groups,
                    bool may_dilate_input = false) {
  const auto inputs = x.dimensions(), outputs = out.dimensions();
  const size_t rank = inputs.size();
  Require(3 <= rank && rank <= kImageAxes + 1 && outputs.size() == rank,
          "images must have a batch, one to three spatial axes and channels");
  Require(x.element_count() && out.element_count(), "an image must not be empty");
  Require(windows.size() == kNumbersInWindow * (rank - 2),
          "windows must have five numbers for each spatial axis");
  Require(inputs[0] == outputs[0], "images must have the same batch");
  Require(groups > 0 && inputs.back() % groups == 0 && outputs.back() % groups == 0,
          "groups must divide the channels");
  p.groups = groups, p.channels = inputs.back() / groups, p.columns = outputs.back() / groups;
  p.axes[0].inputs = p.axes[0].outputs = inputs[0];
  int64_t depth = p.channels;
  for (size_t i = 1; i + 1 < rank; ++i) {
    const int64_t* const n = windows.begin() + kNumbersInWindow * (i - 1);
    Require(std::all_of(n, n + 4, [](int64_t v) { return 0 < v && v <= kMaxWindowNumber; }) &&
                -kMaxWindowNumber <= n[4] && n[4] <= kMaxWindowNumber,
            "a number in windows is out of range");
    Require(may_dilate_input || n[3] == 1, "this call takes no dilation of its input");
    Require(depth <= kMaxDepth / n[0], "a window has too many taps");
    depth *= n[0];
    p.axes[kImageAxes + 1 - rank + i] = {inputs[i], outputs[i], n[0], n[1], n[2], n[3], n[4]};
  }
  p.x = Floats("x", x, x.element_count());
  return Floats("an image", out, out.element_count());
}

float* CheckPooling(Windows& p, Buffer x, Buffer out, Numbers windows) {
  float* const data =
      CheckWindows(p, x, out, windows, x.dimensions().size() ? x.dimensions().back() : 0);
  Require(p.columns == 1, "pooling must keep the channels");
  return data;
}

void CheckEpilogue(Convolution& p, Buffer scale, Buffer bias, Buffer residual, Buffer gate,
                   Result out, int32_t activation) {
  Require(0 <= activation && activation <= static_cast<int32_t>(ImageActivation::kHardSwish),
          "this activation is not supported");
  p.epilogue = {OptionalFloats("scale", scale, p.groups * p.columns),
                OptionalFloats("bias", bias, p.groups * p.columns),
                OptionalFloats("residual", residual, out->element_count()),
                static_cast<ImageActivation>(activation)};
  p.gate = OptionalFloats("gate", gate, p.axes[0].inputs * p.groups * p.channels);
}

void CheckStrides(Convolution& p, Numbers strides, size_t spatial, int64_t elements) {
  constexpr const char* kOutside = "w_strides reach outside w";
  Require(strides.size() == spatial + 3, "w_strides must have a start, and a stride for each axis");
  int64_t low = p.strides.first = strides[0], high = low;
  const auto checked = [&](int64_t stride, int64_t size) {
    int64_t reach, &end = stride < 0 ? low : high;
    Require(!__builtin_mul_overflow(stride, size - 1, &reach) &&
                !__builtin_add_overflow(end, reach, &end),
            kOutside);
    return size > 1 ? stride : 0;
  };
  for (size_t i = 0; i < spatial; ++i) {
    const size_t a = kImageAxes - spatial + i;
    p.strides.taps[a] = checked(strides[1 + i], p.axes[a].taps);
  }
  p.strides.channel = checked(strides[spatial + 1], p.channels);
  p.strides.column = checked(strides[spatial + 2], p.groups * p.columns);
  Require(0 <= low && high < elements, kOutside);
}

int64_t DepthOf(const Windows& p) {
  int64_t depth = p.channels;
  for (const WindowAxis& axis : p.axes) depth *= axis.taps;
  return depth;
}

bool CoversDepth(const Convolution& p) {
  std::vector<std::pair<int64_t, int64_t>> axes = {{p.strides.channel, p.channels}};
  for (int a = 0; a < kImageAxes; ++a) {
    axes.emplace_back(std::abs(p.strides.taps[a]), p.axes[a].taps);
  }
  std::sort(axes.begin(), axes.end());
  int64_t covered = 1;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride != covered) return false;
    covered *= size;
  }
  return p.strides.column == 0;
}

// An array without rows, by which the products' checks learn the sizes of a matrix.
struct NoRows {
  explicit NoRows(std::vector<int64_t> sizes) : shape(std::move(sizes)) {
    raw.dtype = XLA_FFI_DataType_F32, raw.rank = shape.size(), raw.dims = shape.data();
  }
  Buffer buffer() const { return Buffer(&raw); }

  std::vector<int64_t> shape;
  XLA_FFI_Buffer raw = {};
};

}  // namespace

Convolution CheckConvolution(Buffer x, Buffer w, Buffer scale, Buffer bias, Buffer residual,
                             Buffer gate, Result out, Numbers windows, Numbers w_strides,
                             int64_t groups, int32_t activation) {
  Convolution p;
  p.out = CheckWindows(p, x, *out, windows, groups, true);
  for (const Type type : {Type::kF32, Type::kBF16, Type::kF16}) {
    if (XlaType(type) == w.element_type()) p.w = {w.untyped_data(), type};
  }
  Require(p.w.data, "w must hold f32, bf16 or f16");
  CheckStrides(p, w_strides, x.dimensions().size() - 2, w.element_count());
  CheckEpilogue(p, scale, bias, residual, gate, out, activation);
  return p;
}

QuantizedConvolution CheckQuantizedConvolution(
    Buffer x, Buffer codes, Buffer w_scale, Buffer zero_point, Buffer offset, Buffer block_scale,
    Buffer block_offset, Buffer exponent, Buffer scale, Buffer bias, Buffer residual, Buffer gate,
    Result out, Numbers windows, Numbers w_strides, int64_t groups, int32_t activation,
    int32_t packing, xla::ffi::Span<const int8_t> table, bool unsigned_codes, int64_t group_size,
    bool quantize_x) {
  QuantizedConvolution p;
  p.out = CheckWindows(p, x, *out, windows, groups, true);
  CheckStrides(p, w_strides, x.dimensions().size() - 2, DepthOf(p));
  CheckEpilogue(p, scale, bias, residual, gate, out, activation);
  const NoRows inputs({0, DepthOf(p)}), outputs({1, 0, p.groups * p.columns}), none({0});
  if (codes.element_type() == DataType::S32) {
    p.matrix = CheckQuantized(inputs.buffer(), codes, w_scale, zero_point, none.buffer(),
                              none.buffer(), outputs.buffer(), packing == kBytePacking ? 8 : 4,
                              group_size, false, quantize_x, 0);
  } else {
    p.matrix =
        CheckQuantizedV2(inputs.buffer(), codes, w_scale, zero_point, offset, block_scale,
                         block_offset, exponent, none.buffer(), none.buffer(), outputs.buffer(),
                         packing, table, unsigned_codes, group_size, false, quantize_x, 0);
  }
  const bool is_dilated = std::any_of(p.axes, p.axes + kImageAxes,
                                      [](const WindowAxis& a) { return a.input_dilation > 1; });
  Require(CoversDepth(p), "w_strides must cover K exactly");
  Require(p.groups == 1 || p.columns % kPanel == 0, "each group must have whole panels");
  Require((!quantize_x && !is_dilated) || (p.channels % kBlock == 0 && p.strides.channel == 1),
          "quantize_x and an input dilation need channels that are whole blocks of K");
  Require(!quantize_x || (!p.gate && group_size % kBlock == 0),
          "quantize_x goes with neither a gate nor groups of 16");
  return p;
}

WeightGradient CheckWeightGradient(Buffer x, Buffer g, Result out, Numbers windows,
                                   int64_t groups) {
  WeightGradient p;
  p.g = CheckWindows(p, x, g, windows, groups);
  int64_t count;
  Require(!__builtin_mul_overflow(DepthOf(p), p.groups * p.columns, &count),
          "the weights are too many");
  p.out = Floats("the result", *out, count);
  return p;
}

MaxPool CheckMaxPool(Buffer x, Result out, Numbers windows, float padding) {
  MaxPool p;
  p.out = CheckPooling(p, x, *out, windows), p.padding = padding;
  return p;
}

MaxPoolGradient CheckMaxPoolGradient(Buffer x, Buffer g, Result out, Numbers windows) {
  MaxPoolGradient p;
  p.g = CheckPooling(p, x, g, windows);
  p.out = Floats("the result", *out, x.element_count());
  return p;
}

}  // namespace bfc::ffi
