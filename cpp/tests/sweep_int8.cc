// Products of int8 with int8. Every result has exactly one right value.

#include <algorithm>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

constexpr int64_t kMaxDepth = 131071;

// `sum` is exact, because float64 holds every integer that can occur.
double Epilogue(const Int8Product& p, double sum, double bias, double scale) {
  const bool integer_bias = p.bias.type == Type::kI32;
  if (integer_bias) sum = std::clamp<double>(sum + bias, INT32_MIN, INT32_MAX);
  if (p.scale) sum = Round(Round(sum, Type::kF32) * scale, Type::kF32);
  if (p.scale && !integer_bias) sum = Round(sum + bias, Type::kF32);
  sum = Activate({sum}, p.activation, Type::kF32).value;
  if (p.out.type != Type::kI8) return sum;
  if (std::isnan(sum)) return 0;
  sum = std::clamp(sum, -127.0, 127.0);
  return p.rounding == Rounding::kHalfEven     ? std::nearbyint(sum)
         : p.rounding == Rounding::kTowardZero ? std::trunc(sum)
                                               : std::round(sum);
}

// An array without data is absent.
void CheckInt8(Checker& checker, Int8Product p, const Array& x, const Array& w, const Array& bias,
               const Array& scale, Type out_type) {
  Result out(out_type, p.groups * p.rows * p.columns);
  p.x = x.input(), p.w = w.input(), p.bias = bias.input(), p.out = out.array.output();
  p.scale = scale.data<float>();
  const std::vector<Estimate> sums = Multiply(p, DenseOperands(p, x, w));
  for (size_t i = 0; i < sums.size(); ++i) {
    const int64_t n = i % p.columns;
    out.Expect(i, {Epilogue(p, sums[i].value, bias.data() ? bias[n] : 0, p.scale ? scale[n] : 1)});
  }
  checker.Check(p, {&out});
}

// Values near zero, and near either end of the range, where adding to them saturates.
Array IntegerBias(int64_t size, Random& random) {
  Array bias(Type::kI32, size);
  for (int64_t n = 0; n < size; ++n) {
    const int64_t small = random.Between(0, 20000);
    bias.Set(n, random.Pick({small, -small, INT32_MAX - small, INT32_MIN + small}));
  }
  return bias;
}

void CheckRandom(Checker& checker, const Shape& shape, bool transpose_w, bool rescale) {
  if (!checker.BeginOneOfMany(shape.work(), shape.always)) return;
  Random& random = checker.random;
  Int8Product p;
  const Array index = SetShape(p, shape, random);
  p.transpose_w = transpose_w;
  const Array x(Type::kI8, p.x_groups * p.rows * p.depth, random);
  const Array w(Type::kI8, p.stack * p.depth * p.columns, random);
  Array bias, scale;
  Type out = Type::kI32;
  if (rescale) {
    out = random.Pick({Type::kI8, Type::kI8, Type::kF32, Type::kBF16, Type::kF16});
    // Most results then lie within int8's range, and some beyond it.
    scale = Array(Type::kF32, p.columns, random, 0.03 / std::sqrt(p.depth + 1));
    if (shape.non_finite) PlantAtEnds(scale, 1, random.Pick({INFINITY, NAN}), random);
    p.rounding = static_cast<Rounding>(random.Between(0, 2));
  }
  if (rescale && random.OneIn(2)) {
    bias = Array(Type::kF32, p.columns, random, 50);
  } else if (random.OneIn(2)) {
    bias = IntegerBias(p.columns, random);
  }
  const bool integer = out == Type::kI8 || out == Type::kI32;
  p.activation = static_cast<Activation>(random.OneIn(3) ? random.Between(1, integer ? 1 : 2) : 0);
  CheckInt8(checker, p, x, w, bias, scale, out);
}

// Instructions that add pairs of products in int16, or negate a byte, go wrong only here.
void CheckExtremes(Checker& checker, const Shape& shape, bool transpose_w) {
  if (!checker.Begin(shape.work())) return;
  Int8Product p;
  SetShape(p, shape, checker.random);
  p.transpose_w = transpose_w;
  Array x(Type::kI8, p.rows * p.depth), w(Type::kI8, p.depth * p.columns);
  for (int64_t i = 0; i < x.size(); ++i) x.Set(i, i / p.depth % 2 ? 127 : -128);
  for (int64_t i = 0; i < w.size(); ++i) {
    w.Set(i, (transpose_w ? i / p.depth : i % p.columns) % 2 ? 127 : -128);
  }
  CheckInt8(checker, p, x, w, {}, {}, Type::kI32);
}

// Every tie within int8's range and beyond it, and the floats on either side of each.
void CheckTies(Checker& checker, Rounding rounding) {
  std::vector<double> scales;
  for (float tie = -130.5; tie < 131; ++tie) {
    scales.insert(scales.end(), {std::nextafter(tie, -200.0f), tie, std::nextafter(tie, 200.0f)});
  }
  if (!checker.Begin(scales.size())) return;
  Int8Product p;
  p.rows = p.depth = 1, p.columns = scales.size(), p.rounding = rounding;
  const auto ones = [](size_t size) { return Array(Type::kI8, std::vector<double>(size, 1)); };
  CheckInt8(checker, p, ones(1), ones(p.columns), {}, Array(Type::kF32, scales), Type::kI8);
}

}  // namespace

void SweepInt8(Checker& checker) {
  uint64_t seed = 100;
  for (bool transpose_w : {false, true}) {
    for (bool rescale : {false, true}) {
      for (const Shape& shape : ProductShapes(++seed)) {
        CheckRandom(checker, shape, transpose_w, rescale);
      }
    }
    for (int64_t rows : {1, 2, 7, 20, 70}) CheckExtremes(checker, {rows, 131, 67}, transpose_w);
    CheckExtremes(checker, {21, 259, 19}, transpose_w);
    CheckExtremes(checker, {2, kMaxDepth, 2}, transpose_w);
  }
  for (Rounding rounding : {Rounding::kHalfEven, Rounding::kTowardZero, Rounding::kHalfAway}) {
    CheckTies(checker, rounding);
  }
}

}  // namespace bfc::tests
