// Products with quantized weights, which are packed here from the description in docs/formats.md.

#include <algorithm>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

enum class Mode { kForward, kQuantizeX, kSumOverN };

struct Format {
  int bits;
  bool zero_point;
  Mode mode;
};

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Packed {
  Array codes, scale, zero_point;
};

// Makes up weights for `p`, and writes what they stand for into `operands`. With `extreme`, all the
// codes of an output are the lowest or the highest.
Packed MakeWeights(QuantizedProduct& p, bool zero_point, bool extreme, Operands& operands,
                   Random& random) {
  const int64_t inputs = p.transpose_w ? p.depth : p.columns;
  const int64_t outputs = p.transpose_w ? p.columns : p.depth;
  const int64_t blocks = CeilDiv(inputs, kBlock), group = random.Pick({0, 1, 1, 2, 3, 4, 8});
  p.panels = CeilDiv(outputs, kPanel), p.words = blocks * p.bits;
  p.group_size = (group ? group : blocks + 1) * kBlock;
  p.scale_groups = group ? CeilDiv(blocks, group) : 1;
  const int64_t groups = p.stack * p.panels * p.scale_groups * kPanel;
  Packed packed = {Array(Type::kI32, p.stack * p.panels * p.words * kPanel),
                   Array(Type::kF32, groups), zero_point ? Array(Type::kI8, groups) : Array()};
  p.w = packed.codes.input();
  p.scale = packed.scale.data<float>(), p.zero_point = packed.zero_point.data<int8_t>();

  operands.w.resize(p.stack * outputs * inputs);
  operands.w_size.resize(operands.w.size());
  const int half = 1 << (p.bits - 1), per_word = 32 / p.bits;
  for (int64_t column = 0; column < p.stack * outputs; ++column) {
    const int64_t matrix = column / outputs, n = column % outputs;
    const int64_t panel = matrix * p.panels + n / kPanel, lane = n % kPanel;
    uint32_t* words = packed.codes.data<uint32_t>() + panel * p.words * kPanel + lane;
    for (int64_t first = 0; first < inputs; first += p.group_size) {
      const int64_t at = (panel * p.scale_groups + first / p.group_size) * kPanel + lane;
      const int zero = zero_point ? random.Between(-half, half - 1) : 0;
      if (zero_point) packed.zero_point.Set(at, zero);
      packed.scale.Set(at, random.Uniform() / half);
      for (int64_t k = first; k < std::min(inputs, first + p.group_size); ++k) {
        const int code = extreme ? (n % 2 ? half - 1 : -half) : random.Between(-half, half - 1);
        const int place = k % per_word, shift = 8 * (place % 4) + 4 * (place / 4);
        words[k / per_word * kPanel] |= static_cast<uint32_t>(code & (2 * half - 1)) << shift;
        const int64_t i = p.transpose_w ? column * inputs + k : (matrix * inputs + k) * outputs + n;
        operands.w[i] = (code - zero) * static_cast<double>(p.scale[at]);
        // A kernel may take the zero point, or an offset of its own, out of the sum.
        operands.w_size[i] = 2 * half * p.scale[at];
      }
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
  QuantizedProduct p;
  const Array index = SetShape(p, shape, random);
  p.bits = format.bits;
  p.transpose_w = format.mode != Mode::kSumOverN, p.quantize_x = format.mode == Mode::kQuantizeX;
  Operands operands;
  const Packed packed = MakeWeights(p, format.zero_point, extreme, operands, random);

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
    for (int64_t k = 0; k < p.depth; k += kBlock) {
      RoundBlock(&operands.x[row + k], std::min<int64_t>(kBlock, p.depth - k));
    }
  }
  Result out(any_type(), p.groups * p.rows * p.columns);
  const Array bias = ExpectFloats(p, operands, out, random);
  checker.Check(p, {&out});
}

}  // namespace

void SweepQuantized(Checker& checker) {
  uint64_t seed = 200;
  for (int bits : {8, 4}) {
    for (bool zero_point : {false, true}) {
      for (Mode mode : {Mode::kForward, Mode::kQuantizeX, Mode::kSumOverN}) {
        const Format format = {bits, zero_point, mode};
        for (const Shape& shape : ProductShapes(++seed)) {
          if (checker.BeginOneOfMany(shape.work(), shape.always))
            CheckQuantized(checker, shape, format, false);
        }
        // Sums that are kept in int16 for a while come closest to overflowing here.
        for (int64_t rows : {1, 3, 6, 20}) {
          const Shape shape = {rows, mode == Mode::kQuantizeX ? 290 : 20, 19};
          if (checker.Begin(shape.work())) CheckQuantized(checker, shape, format, true);
        }
      }
    }
  }
}

}  // namespace bfc::tests
