#include "ffi/arguments.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace bfc::ffi {
namespace {

using Shape = std::initializer_list<int64_t>;
using Types = std::initializer_list<Type>;
using xla::ffi::DataType;

constexpr int64_t kAnySize = -1;
constexpr int64_t kMaxInt8Depth = (1 << 17) - 1;  // more products of -128 and -128 overflow int32

const Types kFloats = {Type::kF32, Type::kF64, Type::kBF16, Type::kF16};
const Types kFloatsUpTo32 = {Type::kF32, Type::kBF16, Type::kF16};

// In the order of `Type`.
constexpr struct {
  DataType xla;
  const char* name;
} kTypes[] = {{DataType::F32, "f32"}, {DataType::F64, "f64"}, {DataType::BF16, "bf16"},
              {DataType::F16, "f16"}, {DataType::S8, "s8"},   {DataType::S32, "s32"},
              {DataType::U8, "u8"}};

template <class Sizes>
std::string Describe(const Sizes& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

Input CheckType(const char* name, Buffer buffer, Types types) {
  for (Type type : types) {
    if (XlaType(type) == buffer.element_type()) return {buffer.untyped_data(), type};
  }
  std::string message = std::string(name) + " must have one of the types";
  for (Type type : types) (message += " ") += kTypes[static_cast<int>(type)].name;
  throw std::invalid_argument(message);
}

template <class Sizes = Shape>
Input Check(const char* name, Buffer buffer, Types types, const Sizes& shape) {
  const auto got = buffer.dimensions();
  const auto fits = [](int64_t want, int64_t size) { return want == kAnySize || want == size; };
  if (!std::equal(shape.begin(), shape.end(), got.begin(), got.end(), fits)) {
    throw std::invalid_argument(std::string(name) + " must have shape " + Describe(shape) +
                                "; got " + Describe(got));
  }
  return CheckType(name, buffer, types);
}

// How many arrays of shape `last` the buffer holds. It may have any axes ahead of those, or none,
// because XLA may copy an array to reshape it.
int64_t CountOf(const char* name, Buffer buffer, Shape last) {
  const auto got = buffer.dimensions();
  bool fits =
      got.size() >= last.size() && std::equal(last.begin(), last.end(), got.end() - last.size());
  int64_t count = 1;
  for (size_t axis = 0; fits && axis + last.size() < got.size(); ++axis) {
    fits = !__builtin_mul_overflow(count, got[axis], &count);
  }
  if (!fits) {
    throw std::invalid_argument(std::string(name) + " must have shape [..., " +
                                Describe(last).substr(1) + "; got " + Describe(got));
  }
  return count;
}

bool IsAbsent(Buffer buffer) {
  return buffer.dimensions().size() == 1 && buffer.dimensions()[0] == 0;
}

Input CheckOptional(const char* name, Buffer buffer, Types types, Shape shape) {
  return IsAbsent(buffer) ? Input{} : Check(name, buffer, types, shape);
}

Output CheckResult(const char* name, Result result, Types types, Shape shape) {
  return {result->untyped_data(), Check(name, *result, types, shape).type};
}

Activation CheckActivation(int32_t code, Activation last = Activation::kSilu) {
  Require(code >= 0 && code <= static_cast<int32_t>(last), "this activation is not supported");
  return static_cast<Activation>(code);
}

int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0); }

Type Wide(Type type) { return type == Type::kF64 ? Type::kF64 : Type::kF32; }

// The sizes come from the result and from x. Everything else must agree with them.
void CheckOutAndX(Product& p, Result out, Types out_types, Buffer x, Types x_types) {
  p.out = CheckResult("the result", out, out_types, {kAnySize, kAnySize, kAnySize});
  p.groups = out->dimensions()[0];
  p.rows = out->dimensions()[1];
  p.columns = out->dimensions()[2];
  p.x = CheckType("x", x, x_types);
  Require(x.dimensions().size() > 0, "x must have an axis to sum over");
  p.depth = x.dimensions().back();
  const int64_t rows = CountOf("x", x, {p.depth});
  p.x_groups = p.rows ? rows / p.rows : 1;
  Require(rows == p.x_groups * p.rows, "x must have as many rows in a group as the result");
  Require(p.groups == 0 || (p.x_groups > 0 && p.groups % p.x_groups == 0),
          "the groups of x must divide those of the result");
}

void CheckStack(Product& p, int64_t matrices, Buffer index) {
  p.stack = matrices;
  p.index =
      static_cast<const int32_t*>(CheckOptional("index", index, {Type::kI32}, {p.groups}).data);
  Require(p.groups == 0 || (p.index ? p.stack > 0 : p.stack == p.groups),
          "w must hold a matrix for each group, or at least one if there is an index");
}

void CheckMatrices(Product& p, Buffer w, Types types, bool transpose_w, Buffer index) {
  p.transpose_w = transpose_w;
  p.w = CheckType("w", w, types);
  CheckStack(
      p, CountOf("w", w, {transpose_w ? p.columns : p.depth, transpose_w ? p.depth : p.columns}),
      index);
}

void CheckRescaling(Int8Product& p, Buffer bias, Buffer scale, int32_t activation,
                    int32_t rounding) {
  if (p.out.type == Type::kI32) {
    Require(IsAbsent(scale), "an s32 result takes no scale");
    p.bias = CheckOptional("b", bias, {Type::kI32}, {p.columns});
  } else {
    p.scale = static_cast<const float*>(Check("scale", scale, {Type::kF32}, {p.columns}).data);
    p.bias = CheckOptional("b", bias, {Type::kI32, Type::kF32}, {p.columns});
  }
  const bool integer =
      p.out.type == Type::kI32 || p.out.type == Type::kI8 || p.out.type == Type::kU8;
  p.activation = CheckActivation(activation, integer ? Activation::kRelu : Activation::kRelu6);
  Require(rounding >= 0 && rounding <= static_cast<int32_t>(Rounding::kHalfAway),
          "this rounding is not supported");
  p.rounding = static_cast<Rounding>(rounding);
}

// The shape of an array of quantized weights that has `rows` entries along K.
std::vector<int64_t> PartShape(Buffer codes, int64_t rows, int64_t lanes = kPanel) {
  std::vector<int64_t> shape(codes.dimensions().begin(), codes.dimensions().end());
  shape.end()[-2] = rows, shape.back() = lanes;
  return shape;
}

// What all versions of quantized weights have. The codes are 32-bit words, or their bytes.
void CheckCodes(QuantizedProduct& p, Buffer x, Buffer codes, Types code_types, Buffer zero_point,
                Buffer index, Buffer bias, Result out, int64_t group_size, bool sum_over_n,
                int32_t activation) {
  Require(!(sum_over_n && p.quantize_x), "quantize_x applies only to the sum over K");
  CheckOutAndX(p, out, kFloatsUpTo32, x, kFloatsUpTo32);
  p.transpose_w = !sum_over_n;
  p.bits = kPackings[p.packing].bits;
  const int64_t k = sum_over_n ? p.columns : p.depth, blocks = CeilDiv(k, kBlock);
  p.panels = CeilDiv(sum_over_n ? p.depth : p.columns, kPanel);
  p.words = blocks * p.bits;
  p.scale_groups = group_size ? CeilDiv(k, group_size) : 1;
  p.supergroups = CeilDiv(k, kSupergroup);
  p.group_size = group_size && group_size <= k + kSupergroup ? group_size : (blocks + 1) * kBlock;
  p.w = CheckType("the codes", codes, code_types);
  const int64_t lanes = p.w.type == Type::kU8 ? 4 * kPanel : kPanel;
  CheckStack(p, CountOf("the codes", codes, {p.panels, p.words, lanes}), index);
  if (!IsAbsent(zero_point)) {
    p.zero_point = static_cast<const int8_t*>(
        Check("zero_point", zero_point, {Type::kI8}, PartShape(codes, p.scale_groups)).data);
  }
  p.bias = CheckOptional("b", bias, kFloatsUpTo32, {p.columns});
  p.activation = CheckActivation(activation);
}

Scales CheckScales(const char* name, Buffer scales, Types types, Buffer codes, int64_t rows) {
  // Version 3 holds floats as their bytes, whose count and signedness tell the floats' type.
  constexpr struct {
    Type bytes, floats;
    int64_t size;
    ScaleType type;
  } kAsBytes[] = {{Type::kU8, Type::kF32, 4, ScaleType::kF32},
                  {Type::kU8, Type::kF16, 2, ScaleType::kF16},
                  {Type::kI8, Type::kBF16, 2, ScaleType::kBF16}};
  for (const auto& [bytes, floats, size, type] : kAsBytes) {
    if (scales.element_type() == XlaType(bytes) && scales.dimensions().size() > 0 &&
        scales.dimensions().back() == size * kPanel &&
        std::find(types.begin(), types.end(), floats) != types.end()) {
      return {Check(name, scales, {bytes}, PartShape(codes, rows, size * kPanel)).data, type};
    }
  }
  const Input input = Check(name, scales, types, PartShape(codes, rows));
  constexpr Type kStoredAs[] = {Type::kF32, Type::kF16, Type::kBF16, Type::kU8, Type::kI8};
  const auto* found = std::find(std::begin(kStoredAs), std::end(kStoredAs), input.type);
  return {input.data, static_cast<ScaleType>(found - kStoredAs)};
}

PerGroup CheckPerGroup(const QuantizedProduct& p, const char* name, Buffer values, Buffer block,
                       Buffer codes) {
  const Types types = {Type::kF32, Type::kF16, Type::kBF16, Type::kU8, Type::kI8};
  PerGroup checked = {CheckScales(name, values, types, codes, p.scale_groups), {}};
  Require(IsAbsent(block) != (checked.values.type == ScaleType::kI8),
          "block_scale and block_offset go with s8 scales and offsets, and only with those");
  if (IsAbsent(block)) return checked;
  Require(kSupergroup % p.group_size == 0, "with s8 scales, group_size must divide 256");
  checked.block = CheckScales("a block's number", block, kFloatsUpTo32, codes, p.supergroups);
  return checked;
}

void CheckExponent(QuantizedProduct& p, Buffer exponent, Buffer codes) {
  const auto got = exponent.dimensions();
  auto shape = PartShape(codes, kAnySize);
  // Version 3 has two rows for each panel. Its exponents are the bytes around where those meet.
  const bool has_halves = got.size() == shape.size() && got.end()[-3] != p.panels;
  if (has_halves) shape.end()[-3] = 2 * p.panels, shape.back() = kAnySize;
  p.exponent = static_cast<const uint8_t*>(Check("exponent", exponent, {Type::kU8}, shape).data);
  if (p.panels == 0 || p.stack == 0) return;  // Nothing will be read.
  const int64_t row = exponent.element_count() ? got.end()[-2] * got.back() : 0;
  p.exponent_stride = has_halves ? 2 * row : row;
  Require(p.exponent_stride >= kPanel, "exponent must have an entry for each output");
  if (has_halves) p.exponent += row - kPanel / 2;
}

// Channelwise operands keep their own shapes too. The view follows from where the per-channel one
// has the full sizes, and where it has size 1.
ChannelView CheckView(const char* name, Buffer per_channel, Buffer full) {
  const auto shape = full.dimensions(), got = per_channel.dimensions();
  ChannelView view;
  int64_t* const runs[] = {&view.inner, &view.channels, &view.outer, &view.groups};
  bool fits = got.size() == shape.size();
  for (size_t axis = shape.size(), run = 0; fits && axis-- > 0;) {
    const bool varies = got[axis] == shape[axis];
    if (shape[axis] != 1 && varies != (run % 2 == 1)) ++run;
    fits = run < 4 && (varies || got[axis] == 1);
    if (fits) *runs[run] *= shape[axis];
  }
  if (!fits) {
    throw std::invalid_argument(
        std::string(name) + " must have shape " + Describe(shape) +
        " with one or two runs of axes set to 1, the second at the end; got " + Describe(got));
  }
  return view;
}

Channelwise CheckMap(Buffer x, const char* name, Buffer values, Result out, int32_t activation) {
  Channelwise p;
  static_cast<ChannelView&>(p) = CheckView(name, values, x);
  p.x = CheckType("x", x, kFloats);
  p.values = CheckType(name, values, {Wide(p.x.type)}).data;
  p.out = {out->untyped_data(),
           Check("the result", *out, {p.x.type, Wide(p.x.type)}, x.dimensions()).type};
  p.activation = CheckActivation(activation);
  return p;
}

}  // namespace

DataType XlaType(Type type) { return kTypes[static_cast<int>(type)].xla; }

DenseProduct CheckDense(Buffer x, Buffer w, Buffer index, Buffer bias, Result out, bool transpose_w,
                        int32_t activation) {
  DenseProduct p;
  CheckOutAndX(p, out, kFloats, x, kFloats);
  CheckMatrices(p, w, {Type::kF32, Type::kF64, Type::kBF16, Type::kF16, Type::kI8}, transpose_w,
                index);
  p.bias = CheckOptional("b", bias, kFloats, {p.columns});
  for (Type type : {p.x.type, p.w.type, p.bias.type}) {
    Require(type != Type::kF64 || p.out.type == Type::kF64, "f64 operands need an f64 result");
  }
  p.activation = CheckActivation(activation);
  return p;
}

InterleavedProduct CheckInterleaved(Buffer x, Buffer w, Buffer index, Result out, int64_t heads,
                                    bool transpose_w) {
  InterleavedProduct p;
  CheckOutAndX(p, out, {Type::kF32}, x, {Type::kF32});
  Require(heads > 0 && p.groups % heads == 0, "heads must divide the groups of the result");
  p.heads = heads, p.transpose_w = transpose_w;
  p.w = CheckType("w", w, {Type::kF32, Type::kBF16, Type::kF16, Type::kI8});
  const int64_t outer = transpose_w ? p.columns : p.depth,
                inner = transpose_w ? p.depth : p.columns;
  Product entries;
  entries.groups = p.groups / heads;
  CheckStack(entries, CountOf("w", w, {outer, heads, inner}), index);
  p.stack = entries.stack, p.index = entries.index;
  return p;
}

ScaledProduct CheckScaled(Buffer x, Buffer codes, Buffer index, Buffer scale_row, Buffer scale,
                          Buffer zero_point, Result out, int32_t bits, bool unsigned_codes,
                          bool transpose_w) {
  Require(bits == 8 || bits == 4, "bits must be 8 or 4");
  ScaledProduct p;
  p.bits = bits, p.unsigned_codes = unsigned_codes, p.transpose_w = transpose_w;
  CheckOutAndX(p, out, kFloatsUpTo32, x, kFloatsUpTo32);
  const int64_t height = transpose_w ? p.columns : p.depth,
                width = transpose_w ? p.depth : p.columns;
  Require(height > 0 && width > 0 && width * bits % 8 == 0,
          "a row of codes must have one or more whole bytes");
  // XLA keeps 4-bit integers two to a byte, the first in the low half.
  const bool has_halves =
      bits == 4 && (codes.element_type() == DataType::S4 || codes.element_type() == DataType::U4);
  if (!has_halves) CheckType("the codes", codes, {Type::kI8, Type::kU8});
  p.w = {codes.untyped_data(), Type::kI8};
  const int64_t count = codes.element_count() * (has_halves ? 1 : 8 / bits);
  Require(count % width == 0 && count / width % height == 0, "the codes must have whole matrices");
  CheckStack(p, count / width / height, index);
  p.scale_row = static_cast<const int32_t*>(
      Check("scale_row", scale_row, {Type::kI32}, {p.groups, height}).data);
  const Types types = {Type::kF32, Type::kBF16, Type::kF16, Type::kI8};
  p.scale = Check("scale", scale, types, {kAnySize, kAnySize});
  p.scale_rows = scale.dimensions()[0], p.scale_columns = scale.dimensions()[1];
  Require(p.scale_rows > 0 && p.scale_columns > 0 && width % p.scale_columns == 0,
          "scale must have a row, and columns that divide a row of codes");
  p.zero_point = CheckOptional("zero_point", zero_point, types, {p.scale_rows, p.scale_columns});
  return p;
}

Int8Product CheckInt8(Buffer x, Buffer w, Buffer index, Buffer bias, Buffer scale, Result out,
                      bool transpose_w, int32_t activation, int32_t rounding) {
  Int8Product p;
  CheckOutAndX(p, out, {Type::kI32, Type::kI8, Type::kF32, Type::kBF16, Type::kF16}, x,
               {Type::kI8});
  CheckMatrices(p, w, {Type::kI8}, transpose_w, index);
  Require(p.depth <= kMaxInt8Depth, "K must be at most 131071, or int32 could overflow");
  CheckRescaling(p, bias, scale, activation, rounding);
  return p;
}

ZeroPointProduct CheckZeroPoints(Buffer x, Buffer w, Buffer index, Buffer bias, Buffer scale,
                                 Buffer x_zero_point, Buffer w_zero_point, Buffer out_zero_point,
                                 Result out, bool transpose_w, int32_t activation,
                                 int32_t rounding) {
  ZeroPointProduct p;
  CheckOutAndX(p, out, {Type::kI32, Type::kI8, Type::kU8, Type::kF32, Type::kBF16, Type::kF16}, x,
               {Type::kI8, Type::kU8});
  CheckMatrices(p, w, {Type::kI8, Type::kU8}, transpose_w, index);
  CheckRescaling(p, bias, scale, activation, rounding);
  const auto check = [](const char* name, Buffer zero_point, Shape shape) {
    return static_cast<const int32_t*>(CheckOptional(name, zero_point, {Type::kI32}, shape).data);
  };
  p.x_zero_point = check("x_zero_point", x_zero_point, {p.x_groups * p.rows});
  p.w_zero_point = check("w_zero_point", w_zero_point, {p.groups, p.columns});
  p.out_zero_point = check("out_zero_point", out_zero_point, {p.columns});
  Require(IsAbsent(out_zero_point) || p.out.type == Type::kI8 || p.out.type == Type::kU8,
          "only an s8 or u8 result takes out_zero_point");
  // How far from its zero point a value can lie.
  const auto reach = [](Input input, Buffer zero_point) {
    return input.type == Type::kI8 && IsAbsent(zero_point) ? 128 : 255;
  };
  Require(p.depth <= INT32_MAX / (reach(p.x, x_zero_point) * reach(p.w, w_zero_point)),
          "K is so large that int32 could overflow");
  return p;
}

QuantizedProduct CheckQuantized(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                Buffer index, Buffer bias, Result out, int32_t bits,
                                int64_t group_size, bool sum_over_n, bool quantize_x,
                                int32_t activation) {
  Require(bits == 8 || bits == 4, "bits must be 8 or 4");
  Require(group_size >= 0 && group_size % kBlock == 0, "group_size must be a multiple of 32");
  QuantizedProduct p;
  p.packing = bits == 8 ? kBytePacking : kNibblePacking, p.quantize_x = quantize_x;
  CheckCodes(p, x, codes, {Type::kI32, Type::kU8}, zero_point, index, bias, out, group_size,
             sum_over_n, activation);
  p.scale.values = CheckScales("scale", scale, {Type::kF32}, codes, p.scale_groups);
  return p;
}

QuantizedProductV2 CheckQuantizedV2(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                    Buffer offset, Buffer block_scale, Buffer block_offset,
                                    Buffer exponent, Buffer index, Buffer bias, Result out,
                                    int32_t packing, xla::ffi::Span<const int8_t> table,
                                    bool unsigned_codes, int64_t group_size, bool sum_over_n,
                                    bool quantize_x, int32_t activation) {
  Require(packing >= 0 && packing < kPackingCount, "this packing is not supported");
  Require(group_size == kBlock / 2 || (group_size >= 0 && group_size % kBlock == 0),
          "group_size must be 16 or a multiple of 32");
  QuantizedProductV2 p;
  Require(table.size() == sizeof p.table, "the table must have 16 values");
  std::copy(table.begin(), table.end(), p.table);
  p.packing = packing, p.quantize_x = quantize_x;
  CheckCodes(p, x, codes, {Type::kU8}, zero_point, index, bias, out, group_size, sum_over_n,
             activation);
  const bool has_table = kPackings[packing].meaning == Meaning::kIndex;
  Require(IsAbsent(zero_point) || (IsAbsent(offset) && !has_table),
          "zero points go with neither an offset nor a table");
  Require(!unsigned_codes || (!IsAbsent(offset) && !has_table),
          "unsigned codes need an offset and no table");
  p.value_bias = unsigned_codes ? 1 << (p.bits - 1) : 0;
  p.scale = CheckPerGroup(p, "scale", scale, block_scale, codes);
  if (!IsAbsent(offset)) p.offset = CheckPerGroup(p, "offset", offset, block_offset, codes);
  Require(!IsAbsent(offset) || IsAbsent(block_offset), "block_offset needs an offset");
  if (!IsAbsent(exponent)) CheckExponent(p, exponent, codes);
  return p;
}

QuantizedProductV2 CheckQuantizedRows(Buffer x, Buffer codes, Buffer scale, Buffer zero_point,
                                      Buffer offset, Buffer block_scale, Buffer block_offset,
                                      Buffer exponent, Buffer index, Buffer bias, Result out,
                                      int32_t packing, xla::ffi::Span<const int8_t> table,
                                      bool unsigned_codes, int64_t group_size, int32_t activation) {
  Require(group_size == 0 || group_size > kBlock, "group_size must be 0 or more than 32");
  QuantizedProductV2 p =
      CheckQuantizedV2(x, codes, scale, zero_point, offset, block_scale, block_offset, exponent,
                       index, bias, out, packing, table, unsigned_codes, group_size,
                       /*sum_over_n=*/false, /*quantize_x=*/true, activation);
  p.x_by_group = true;
  return p;
}

Channelwise CheckBiasAdd(Buffer x, Buffer bias, Result out, int32_t activation) {
  return CheckMap(x, "b", bias, out, activation);
}

Channelwise CheckAxpy(Buffer x, Buffer y, Buffer scale, Result out, int32_t activation) {
  Channelwise p = CheckMap(x, "scale", scale, out, activation);
  p.y = Check("y", y, {p.x.type}, x.dimensions());
  return p;
}

ChannelSum CheckBiasGrad(Buffer g, Result sums) {
  ChannelSum p;
  static_cast<ChannelView&>(p) = CheckView("the sums", *sums, g);
  p.g = CheckType("g", g, kFloats);
  CheckType("the sums", *sums, {Wide(p.g.type)});
  p.sums = sums->untyped_data();
  return p;
}

ChannelSum CheckAxpyGrad(Buffer g, Buffer x, Buffer scale, Result sums, Result dx) {
  ChannelSum p = CheckBiasGrad(g, sums);
  p.x = Check("x", x, kFloats, g.dimensions());
  CheckType("g", g, {p.x.type, Wide(p.x.type)});
  if (!IsAbsent(scale) || !IsAbsent(*dx)) {
    p.scale = Check("scale", scale, {Wide(p.x.type)}, sums->dimensions()).data;
    Check("dx", *dx, {p.x.type}, g.dimensions());
    p.dx = dx->untyped_data();
  }
  return p;
}

RowUpdate CheckSetRows(Buffer array, Buffer index, Buffer values, Result out) {
  RowUpdate p;
  const Input input = CheckType("the array", array, {Type::kBF16, Type::kF16, Type::kF32});
  p.array = input.data;
  Check("the result", *out, {input.type}, array.dimensions());
  p.out = out->untyped_data();
  p.values = Check("the values", values, {input.type}, {kAnySize, kAnySize}).data;
  p.count = values.dimensions()[0];
  p.index = static_cast<const int32_t*>(Check("index", index, {Type::kI32}, {p.count}).data);
  const int64_t width = values.dimensions()[1], size = array.element_count();
  Require(width > 0 && width <= size && size % width == 0,
          "the array must have one or more whole rows of the values' width");
  p.rows = size / width, p.row_bytes = array.size_bytes() / p.rows;
  return p;
}

}  // namespace bfc::ffi
