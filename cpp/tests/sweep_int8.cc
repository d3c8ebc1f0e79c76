// Products of 8-bit integers, with and without zero points. Every result has exactly one right
// value.

#include <algorithm>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

constexpr int64_t kMaxDepth = 131071, kMaxDepthWithZeroPoints = 33025;

// `sum` is exact, because float64 holds every integer that can occur.
double Epilogue(const ZeroPointProduct& p, double sum, double bias, double scale, double zero) {
  const bool integer_bias = p.bias.type == Type::kI32;
  if (integer_bias) sum = std::clamp<double>(sum + bias, INT32_MIN, INT32_MAX);
  if (p.scale) sum = Round(Round(sum, Type::kF32) * scale, Type::kF32);
  if (p.scale && !integer_bias) sum = Round(sum + bias, Type::kF32);
  sum = Activate({sum}, p.activation, Type::kF32).value;
  if (p.out.type != Type::kI8 && p.out.type != Type::kU8) return sum;
  if (std::isnan(sum)) return zero;
  sum = p.rounding == Rounding::kHalfEven     ? std::nearbyint(sum)
        : p.rounding == Rounding::kTowardZero ? std::trunc(sum)
                                              : std::round(sum);
  if (p.out.type == Type::kU8) return std::clamp(sum + zero, 0.0, 255.0);
  return std::clamp(sum + zero, p.out_zero_point ? -128.0 : -127.0, 127.0);
}

// The sums of the definition, which subtracts the zero points before it multiplies.
std::vector<Estimate> CentredSums(const ZeroPointProduct& p, const Array& x, const Array& w) {
  Operands operands = DenseOperands(p, x, w);
  for (size_t i = 0; p.x_zero_point && i < operands.x.size(); ++i) {
    operands.x[i] -= p.x_zero_point[i / p.depth];
  }
  if (!p.w_zero_point) return Multiply(p, operands);
  // Groups that pick the same matrix have zero points of their own, so each gets a copy.
  Product each = p;
  each.index = nullptr, each.stack = p.groups;
  std::vector<double> centred;
  for (int64_t g = 0; g < p.groups; ++g) {
    const int64_t index = p.index ? p.index[g] : g;
    const int64_t matrix = std::clamp<int64_t>(index < 0 ? index + p.stack : index, 0, p.stack - 1);
    for (int64_t i = 0; i < p.columns * p.depth; ++i) {
      centred.push_back(operands.w[matrix * p.columns * p.depth + i] -
                        p.w_zero_point[g * p.columns + i / p.depth]);
    }
  }
  operands.w = centred;
  return Multiply(each, operands);
}

// An array without data is absent. A symmetric problem is sent as the plainer kind.
void CheckInt8(Checker& checker, ZeroPointProduct p, const Array& x, const Array& w,
               const Array& bias, const Array& scale, Type out_type) {
  Result out(out_type, p.groups * p.rows * p.columns);
  p.x = x.input(), p.w = w.input(), p.bias = bias.input(), p.out = out.array.output();
  p.scale = scale.data<float>();
  const std::vector<Estimate> sums = CentredSums(p, x, w);
  for (size_t i = 0; i < sums.size(); ++i) {
    const int64_t n = i % p.columns;
    out.Expect(i, {Epilogue(p, sums[i].value, bias.data() ? bias[n] : 0, p.scale ? scale[n] : 1,
                            p.out_zero_point ? p.out_zero_point[n] : 0)});
  }
  const bool symmetric = x.type() == Type::kI8 && w.type() == Type::kI8 && out_type != Type::kU8 &&
                         !p.x_zero_point && !p.w_zero_point && !p.out_zero_point;
  checker.Check(symmetric ? Problem(Int8Product(p)) : Problem(p), {&out});
}

// Zero points for values of this type. Sometimes there are none, and sometimes all are at the
// middle of its range, where the kernel takes a shorter way.
Array ZeroPoints(Type type, int64_t size, Random& random) {
  if (random.OneIn(4)) return {};
  const int middle = type == Type::kU8 ? 128 : 0;
  const bool central = random.OneIn(4);
  Array points(Type::kI32, size);
  for (int64_t i = 0; i < size; ++i) {
    points.Set(i, central ? middle : middle + random.Between(-128, 127));
  }
  return points;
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

void CheckRandom(Checker& checker, const Shape& shape, bool transpose_w, bool rescale,
                 bool zero_points) {
  if (!checker.BeginOneOfMany(shape.work(), shape.always)) return;
  Random& random = checker.random;
  ZeroPointProduct p;
  const Array index = SetShape(p, shape, random);
  p.transpose_w = transpose_w;
  // A deeper sum could overflow with zero points.
  zero_points &= p.depth <= kMaxDepthWithZeroPoints;
  const auto byte_type = [&] { return zero_points && random.OneIn(2) ? Type::kU8 : Type::kI8; };
  const Array x(byte_type(), p.x_groups * p.rows * p.depth, random);
  const Array w(byte_type(), p.stack * p.depth * p.columns, random);
  Array bias, scale;
  Type out = Type::kI32;
  if (rescale) {
    out = random.Pick({byte_type(), byte_type(), Type::kF32, Type::kBF16, Type::kF16});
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
  const bool bytes = out == Type::kI8 || out == Type::kU8, integer = bytes || out == Type::kI32;
  Array x_zero, w_zero, out_zero;
  if (zero_points) {
    x_zero = ZeroPoints(x.type(), p.x_groups * p.rows, random);
    w_zero = ZeroPoints(w.type(), p.groups * p.columns, random);
    if (bytes) out_zero = ZeroPoints(out, p.columns, random);
  }
  p.x_zero_point = x_zero.data<int32_t>(), p.w_zero_point = w_zero.data<int32_t>();
  p.out_zero_point = out_zero.data<int32_t>();
  p.activation = static_cast<Activation>(random.OneIn(3) ? random.Between(1, integer ? 1 : 2) : 0);
  CheckInt8(checker, p, x, w, bias, scale, out);
}

// Instructions that add pairs of products in int16, or negate a byte, go wrong only here.
void CheckExtremes(Checker& checker, const Shape& shape, bool transpose_w) {
  if (!checker.Begin(shape.work())) return;
  ZeroPointProduct p;
  SetShape(p, shape, checker.random);
  p.transpose_w = transpose_w;
  Array x(Type::kI8, p.rows * p.depth), w(Type::kI8, p.depth * p.columns);
  for (int64_t i = 0; i < x.size(); ++i) x.Set(i, i / p.depth % 2 ? 127 : -128);
  for (int64_t i = 0; i < w.size(); ++i) {
    w.Set(i, (transpose_w ? i / p.depth : i % p.columns) % 2 ? 127 : -128);
  }
  CheckInt8(checker, p, x, w, {}, {}, Type::kI32);
}

// Every value lies 255 from its zero point, so the sums are as large as int32 allows.
void CheckFarthest(Checker& checker, Type x_type, Type w_type, bool transpose_w) {
  const Shape shape = {2, kMaxDepthWithZeroPoints, 2};
  if (!checker.Begin(shape.work())) return;
  ZeroPointProduct p;
  SetShape(p, shape, checker.random);
  p.transpose_w = transpose_w;
  const auto end = [](Type type, bool high) { return (type == Type::kU8 ? 0 : -128) + 255 * high; };
  Array x(x_type, 2 * p.depth), w(w_type, 2 * p.depth);
  for (int64_t i = 0; i < 2 * p.depth; ++i) {
    x.Set(i, end(x_type, i / p.depth));
    w.Set(i, end(w_type, transpose_w ? i / p.depth : i % 2));
  }
  const int32_t x_zero[] = {end(x_type, true), end(x_type, false)};
  const int32_t w_zero[] = {end(w_type, true), end(w_type, false)};
  p.x_zero_point = x_zero, p.w_zero_point = w_zero;
  CheckInt8(checker, p, x, w, {}, {}, Type::kI32);
}

// Every tie within int8's range and beyond it, and the floats on either side of each.
void CheckTies(Checker& checker, Rounding rounding) {
  std::vector<double> scales;
  for (float tie = -130.5; tie < 131; ++tie) {
    scales.insert(scales.end(), {std::nextafter(tie, -200.0f), tie, std::nextafter(tie, 200.0f)});
  }
  if (!checker.Begin(scales.size())) return;
  ZeroPointProduct p;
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
        for (bool zero_points : {false, true})
          CheckRandom(checker, shape, transpose_w, rescale, zero_points);
      }
    }
    for (int64_t rows : {1, 2, 7, 20, 70}) CheckExtremes(checker, {rows, 131, 67}, transpose_w);
    CheckExtremes(checker, {21, 259, 19}, transpose_w);
    CheckExtremes(checker, {2, kMaxDepth, 2}, transpose_w);
    for (Type x : {Type::kI8, Type::kU8}) {
      for (Type w : {Type::kI8, Type::kU8}) CheckFarthest(checker, x, w, transpose_w);
    }
  }
  for (Rounding rounding : {Rounding::kHalfEven, Rounding::kTowardZero, Rounding::kHalfAway}) {
    CheckTies(checker, rounding);
  }
}

}  // namespace bfc::tests
