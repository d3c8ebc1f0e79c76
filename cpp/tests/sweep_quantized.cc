// Products with quantized weights, which are packed here from the description in docs/formats.md.

#include <algorithm>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

enum class Mode { kForward, kQuantizeX, kXByGroup, kSumOverN };

struct Format {
  int packing;
  Mode mode;
  bool is_version_1, zero_point;  // In version 2, the scales and offsets are drawn for each case.
};

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Numbers of one type, and what each stands for.
struct Numbers {
  Array stored;
  std::vector<double> values;

  Scales Draw(ScaleType type, int64_t count, double limit, Random& random) {
    constexpr Type kTypes[] = {Type::kF32, Type::kF16, Type::kBF16, Type::kI8, Type::kI8};
    stored = Array(kTypes[static_cast<int>(type)], count, random, limit);
    for (int64_t i = 0; i < count; ++i) {
      if (type == ScaleType::kPowerOfTwo) stored.data<uint8_t>()[i] = random.Between(121, 128);
      values.push_back(type == ScaleType::kPowerOfTwo
                           ? std::ldexp(1, stored.data<uint8_t>()[i] - 127)
                           : stored[i]);
    }
    return {stored.data(), type};
  }
};

struct GroupNumbers {
  Numbers values, block;

  PerGroup Draw(const QuantizedProduct& p, ScaleType type, double limit, Random& random) {
    const int64_t lanes = p.stack * p.panels * kPanel;
    PerGroup drawn = {values.Draw(type, lanes * p.scale_groups, limit, random), {}};
    if (type == ScaleType::kI8) {
      const ScaleType wide = random.Pick({ScaleType::kF16, ScaleType::kF16, ScaleType::kBF16});
      drawn.block = block.Draw(wide, lanes * p.supergroups, limit / 16, random);
    }
    return drawn;
  }

  double At(const QuantizedProduct& p, int64_t panel, int64_t lane, int64_t k) const {
    if (values.values.empty()) return 0;
    const double value = values.values[(panel * p.scale_groups + k / p.group_size) * kPanel + lane];
    if (block.values.empty()) return value;
    return value * block.values[(panel * p.supergroups + k / kSupergroup) * kPanel + lane];
  }
};

struct Packed {
  Array codes, zero_point;
  GroupNumbers scale, offset;
  Numbers exponent;
};

// Chooses the groups, and draws all that the weights have but their codes.
void DrawScaling(QuantizedProduct& p, Format format, int64_t inputs, Packed& packed,
                 Random& random) {
  const bool is_index = kPackings[p.packing].meaning == Meaning::kIndex;
  const int half = 1 << (p.bits - 1), shift = format.is_version_1 ? 0 : random.Between(0, 3);
  const auto type = static_cast<ScaleType>(format.is_version_1 ? 0 : random.Between(0, 4));
  int64_t group = kBlock * random.Pick({0, 1, 1, 2, 3, 4, 8});
  if (type == ScaleType::kI8) group = random.Pick({kBlock, kBlock, 2 * kBlock, kSupergroup});
  if (!format.is_version_1 && random.OneIn(3)) group = kBlock / 2;
  if (p.x_by_group && group && group <= kBlock) group = type == ScaleType::kI8 ? 4 * kBlock : 0;
  p.group_size = group ? group : (CeilDiv(inputs, kBlock) + 1) * kBlock;
  p.scale_groups = group ? CeilDiv(inputs, group) : 1;
  p.supergroups = CeilDiv(inputs, kSupergroup);
  p.scale = packed.scale.Draw(p, type, 1.0 / half, random);
  if (format.zero_point || (shift == 1 && !is_index)) {
    packed.zero_point = Array(Type::kI8, p.stack * p.panels * p.scale_groups * kPanel);
    for (int64_t i = 0; i < packed.zero_point.size(); ++i) {
      packed.zero_point.Set(i, random.Between(-half, half - 1));
    }
    p.zero_point = packed.zero_point.data<int8_t>();
  } else if (shift == 2) {
    p.offset = packed.offset.Draw(p, type, 1, random);
    p.value_bias = is_index || random.OneIn(2) ? 0 : half;
  }
  if (!format.is_version_1 && random.OneIn(3)) {
    p.exponent_stride = kPanel * random.Between(1, 2);
    const int64_t count = p.stack * p.panels * p.exponent_stride;
    packed.exponent.Draw(ScaleType::kPowerOfTwo, count, 1, random);
    p.exponent = packed.exponent.stored.data<uint8_t>();
  }
  for (int8_t& value : p.table) value = is_index ? random.Between(-128, 127) : 0;
  if (is_index) p.table[0] = -128, p.table[15] = 127;
}

// Makes up weights for `p`, and writes what they stand for into `operands`. With `extreme`, all the
// codes of an output are the lowest or the highest.
Packed MakeWeights(QuantizedProduct& p, Format format, bool extreme, Operands& operands,
                   Random& random) {
  const Packing& packing = kPackings[p.packing];
  const int64_t inputs = p.transpose_w ? p.depth : p.columns;
  const int64_t outputs = p.transpose_w ? p.columns : p.depth;
  p.panels = CeilDiv(outputs, kPanel), p.words = CeilDiv(inputs, kBlock) * p.bits;
  Packed packed;
  packed.codes = Array(Type::kI32, p.stack * p.panels * p.words * kPanel);
  p.w = packed.codes.input();
  DrawScaling(p, format, inputs, packed, random);

  operands.w.resize(p.stack * outputs * inputs);
  operands.w_size.resize(operands.w.size());
  const bool is_index = packing.meaning == Meaning::kIndex;
  const int half = 1 << (p.bits - 1);
  for (int64_t column = 0; column < p.stack * outputs; ++column) {
    const int64_t matrix = column / outputs, n = column % outputs;
    const int64_t panel = matrix * p.panels + n / kPanel, lane = n % kPanel;
    uint32_t* words = packed.codes.data<uint32_t>() + panel * p.words * kPanel + lane;
    const double power = p.exponent ? packed.exponent.values[panel * p.exponent_stride + lane] : 1;
    double scale = 0, offset = 0, zero = 0;
    for (int64_t k = 0; k < inputs; ++k) {
      if (k % (kBlock / 2) == 0) {
        scale = packed.scale.At(p, panel, lane, k) * power;
        offset = packed.offset.At(p, panel, lane, k) * power;
        const int64_t at = (panel * p.scale_groups + k / p.group_size) * kPanel + lane;
        zero = p.zero_point ? p.zero_point[at] : 0;
      }
      const int code = extreme ? (n % 2 ? half - 1 : -half) : random.Between(-half, half - 1);
      uint32_t stored = packing.meaning == Meaning::kTwosComplement ? code : code + half;
      const int value = is_index ? p.table[stored] : code;
      for (const Field& field : packing.steps[k % kBlock / 4]) {
        const uint32_t bits = stored & ((1 << field.width) - 1);
        words[(k / kBlock * p.bits + field.word) * kPanel] |= bits << (8 * (k % 4) + field.shift);
        stored >>= field.width;
      }
      const int64_t i = p.transpose_w ? column * inputs + k : (matrix * inputs + k) * outputs + n;
      operands.w[i] = (value + p.value_bias - zero) * scale + offset;
      // A kernel may take the zero point, or an offset of its own, out of the sum.
      operands.w_size[i] = (is_index ? 128 : 2 * half) * std::abs(scale) + std::abs(offset);
    }
  }
  return packed;
}

// Rounds to 127 steps on either side of zero, in float32 as `round_activations` does in Python.
void RoundBlock(double* x, int64_t count) {
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max<float>(largest, std::abs(x[i]));
  const bool finite = std::all_of(x, x + count, [](double v) { return std::isfinite(v); });
  const float inverse = largest > 1e-36f ? 127 / largest : 0;
  const double step = finite ? largest * static_cast<float>(1.0 / 127) : NAN;
  for (int64_t i = 0; i < count; ++i) {
    x[i] = std::nearbyint(static_cast<float>(x[i]) * inverse) * step;
  }
}

void CheckQuantized(Checker& checker, const Shape& shape, Format format, bool extreme) {
  Random& random = checker.random;
  QuantizedProductV2 p;
  const Array index = SetShape(p, shape, random);
  p.packing = format.packing, p.bits = kPackings[p.packing].bits;
  p.transpose_w = format.mode != Mode::kSumOverN, p.x_by_group = format.mode == Mode::kXByGroup;
  p.quantize_x = p.x_by_group || format.mode == Mode::kQuantizeX;
  Operands operands;
  const Packed packed = MakeWeights(p, format, extreme, operands, random);

  const auto any_type = [&] {
    return random.Pick({Type::kF32, Type::kF32, Type::kF32, Type::kBF16, Type::kF16});
  };
  Array x(any_type(), p.x_groups * p.rows * p.depth, random);
  for (int64_t i = 0; extreme && i < x.size(); ++i) x.Set(i, 1 - i / p.depth % 3);
  // Whether infinity gives infinity or NaN depends on when the zero point is subtracted.
  if (shape.non_finite) {
    PlantAtEnds(x, p.depth, p.quantize_x && random.OneIn(2) ? INFINITY : NAN, random);
  }
  p.x = x.input();
  for (int64_t i = 0; i < x.size(); ++i) operands.x.push_back(x[i]);
  for (int64_t row = 0; p.quantize_x && row < x.size(); row += p.depth) {
    const int64_t run = p.x_by_group ? p.group_size : kBlock;
    for (int64_t k = 0; k < p.depth; k += run) {
      RoundBlock(&operands.x[row + k], std::min(run, p.depth - k));
    }
  }
  Result out(any_type(), p.groups * p.rows * p.columns);
  const Array bias = ExpectFloats(p, operands, out, random);
  checker.Check(format.is_version_1 ? Problem(static_cast<QuantizedProduct&>(p)) : Problem(p),
                {&out});
}

}  // namespace

void SweepQuantized(Checker& checker) {
  std::vector<Format> formats;
  for (Mode mode : {Mode::kForward, Mode::kQuantizeX, Mode::kSumOverN}) {
    for (int packing : {kBytePacking, kNibblePacking}) {
      for (bool zero_point : {false, true}) formats.push_back({packing, mode, true, zero_point});
    }
    for (int packing = 0; packing < kPackingCount; ++packing) {
      formats.push_back({packing, mode, false, false});
    }
  }
  for (int packing = 0; packing < kPackingCount; ++packing) {
    formats.push_back({packing, Mode::kXByGroup, false, false});
  }
  uint64_t seed = 200;
  for (const Format& format : formats) {
    for (const Shape& shape : ProductShapes(++seed)) {
      if (checker.BeginOneOfMany(shape.work(), shape.always)) {
        CheckQuantized(checker, shape, format, false);
      }
    }
    // Sums that are kept in int16 for a while come closest to overflowing here.
    for (int64_t rows : {1, 1, 1, 2, 3, 6, 20}) {
      const bool rounds = format.mode == Mode::kQuantizeX || format.mode == Mode::kXByGroup;
      const Shape shape = {rows, rounds ? 290 : 20, 19};
      if (checker.Begin(shape.work())) CheckQuantized(checker, shape, format, true);
    }
    if (format.mode != Mode::kXByGroup || format.packing != kBytePacking) continue;
    // These cross strips and blocks of the depth, and the last would overflow one sum in int32.
    for (const Shape& shape : {Shape{7, 2200, 70}, Shape{50, 1100, 70}, Shape{3, 140000, 2}}) {
      if (checker.Begin(shape.work())) CheckQuantized(checker, shape, format, shape.rows == 3);
    }
  }
}

}  // namespace bfc::tests
