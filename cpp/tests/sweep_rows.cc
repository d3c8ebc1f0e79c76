// Row programs: each operation between loads and a store, of every type and kind of stride.

#include <algorithm>
#include <cmath>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

// Three axes over an array that holds no more than they reach.
struct Strides {
  int64_t each[3], size = 1;

  Strides(const int64_t (&shape)[3], bool may_repeat, Random& random) {
    int64_t next = random.Pick({1, 1, 1, 2, 3});
    const int last = random.OneIn(4) ? 1 : 2;  // the axis that lies last in memory
    for (int axis : {last, 3 - last, 0}) {
      each[axis] = may_repeat && random.OneIn(5) ? 0 : next;
      next = next * shape[axis] + random.Between(0, 2);
      size += each[axis] * (shape[axis] - 1);
    }
  }

  int64_t At(int64_t i, int64_t j, int64_t k) const {
    return i * each[0] + j * each[1] + k * each[2];
  }
};

bool TakesIntegers(Operation operation) {
  return operation == Operation::kIntToFloat ||
         (operation >= Operation::kIntAdd && operation <= Operation::kSelect);
}

bool GivesIntegers(Operation operation) {
  return operation >= Operation::kLess && operation <= Operation::kSelect;
}

Estimate OfFloats(Operation operation, double a, double b, double c = 0) {
  const auto near = [](double value, double roundings) {
    return Estimate{value, roundings * 0x1p-24 * std::abs(value) + 0x1p-119};
  };
  const bool has_nan = std::isnan(a) || std::isnan(b);
  // clang-format off
  switch (operation) {
    case Operation::kRoundToBF16: return {Round(a, Type::kBF16)};
    case Operation::kRoundToF16: return {Round(a, Type::kF16)};
    case Operation::kSqrt: return near(std::sqrt(a), 1);
    case Operation::kRsqrt: return near(1 / std::sqrt(a), 3);
    case Operation::kExp: return near(std::exp(a), 6);
    case Operation::kLogistic: return near(1 / (1 + std::exp(-a)), 8);
    case Operation::kTanh: return near(std::tanh(a), 8);
    case Operation::kErf: return near(std::erf(a), 8);
    case Operation::kErfc: return near(std::erfc(a), 16 + 2 * std::min(a * a, 100.0));
    case Operation::kLog: return near(std::abs(a) < 0x1p-126 ? -INFINITY : std::log(a), 6);
    case Operation::kLog1p: return near(std::log1p(a), 8);
    case Operation::kExpm1: return near(std::expm1(a), 12);
    case Operation::kSin: return near(std::sin(a), 6);
    case Operation::kCos: return near(std::cos(a), 6);
    case Operation::kFloor: return {std::floor(a)};
    case Operation::kPower: return near(std::pow(a, b), 2);
    case Operation::kMultiplyAdd: return {a * b + c, 0x1p-23 * (std::abs(a * b) + std::abs(c))};
    case Operation::kAdd: return near(a + b, 1);
    case Operation::kSubtract: return near(a - b, 1);
    case Operation::kMultiply: return near(a * b, 1);
    case Operation::kDivide: return near(a / b, 1);
    case Operation::kMax: return {has_nan ? NAN : std::max(a, b)};
    case Operation::kMin: return {has_nan ? NAN : std::min(a, b)};
    case Operation::kLess: return {1.0 * (a < b)};
    case Operation::kLessOrEqual: return {1.0 * (a <= b)};
    default: return {1.0 * (a == b)};
  }
  // clang-format on
}

double OfIntegers(Operation operation, int64_t a, int64_t b, int64_t c) {
  const auto wrapped = [](int64_t value) { return static_cast<int32_t>(value); };
  // clang-format off
  switch (operation) {
    case Operation::kIntToFloat: return Round(a, Type::kF32);
    case Operation::kIntAdd: return wrapped(a + b);
    case Operation::kIntSubtract: return wrapped(a - b);
    case Operation::kIntMultiply: return wrapped(a * b);
    case Operation::kIntMax: return std::max(a, b);
    case Operation::kIntMin: return std::min(a, b);
    case Operation::kIntLess: return a < b;
    case Operation::kIntLessOrEqual: return a <= b;
    case Operation::kIntEqual: return a == b;
    case Operation::kAnd: return a & b;
    case Operation::kOr: return a | b;
    case Operation::kXor: return a ^ b;
    default: return a ? c : b;
  }
  // clang-format on
}

Array Operand(Operation operation, int64_t size, Random& random) {
  const Type type = TakesIntegers(operation) ? random.Pick({Type::kI32, Type::kI8, Type::kU8})
                                             : random.Pick({Type::kF32, Type::kBF16, Type::kF16});
  Array array(type, size, random, random.Pick({1e-3, 1.0, 6.0, 100.0, 1e4}));
  for (int64_t i = 0; i < size; i += random.Between(1, 9)) array.Set(i, random.Between(0, 1));
  if (!TakesIntegers(operation) && random.OneIn(2)) {
    array.Set(random.Between(0, size - 1), random.Pick<double>({NAN, INFINITY, -INFINITY}));
  }
  return array;
}

Estimate Fold(Operation operation, const Array& a, int64_t first, int64_t step, int64_t count) {
  Estimate total = {operation == Operation::kSum ? 0 : -INFINITY};
  for (int64_t k = 0; k < count; ++k) {
    const double value = a[first + k * step];
    if (operation == Operation::kLargest) {
      total = OfFloats(Operation::kMax, total.value, value);
    } else {
      total.value += value, total.error += (count / 16 + 16) * 0x1p-24 * std::abs(value);
    }
  }
  return total;
}

void CheckRows(Checker& checker, Operation operation, int64_t rows, int64_t width) {
  if (!checker.BeginOneOfMany(200.0 * rows * width, rows > 100)) return;
  Random& random = checker.random;
  const int64_t shape[3] = {random.Between(1, 3), rows, width};
  std::vector<Strides> strides;
  std::vector<Array> in;
  std::vector<Access> accesses;
  for (int i = 0; i < 4; ++i) strides.emplace_back(shape, i < 3, random);
  for (int i = 0; i < 3; ++i) {
    const Array& array = in.emplace_back(Operand(operation, strides[i].size, random));
    accesses.push_back({array.data(), array.type(), strides[i].each});
  }
  const bool is_truth = GivesIntegers(operation) && operation <= Operation::kEqual;
  const Type type = is_truth                   ? Type::kU8
                    : GivesIntegers(operation) ? Type::kI32
                                               : random.Pick({Type::kF32, Type::kBF16, Type::kF16});
  const Array before(type, strides[3].size, random);
  Result out(type, before.size());
  out.initial = &before;
  accesses.push_back({out.array.data(), type, strides[3].each});
  for (int64_t i = 0; i < before.size(); ++i) out.Expect(i, {before[i]});

  const bool reduces = operation == Operation::kSum || operation == Operation::kLargest;
  for (int64_t row = 0; row < shape[0] * rows; ++row) {
    const auto at = [&](int i, int64_t k) { return strides[i].At(row / rows, row % rows, k); };
    const Estimate total = Fold(operation, in[0], at(0, 0), strides[0].each[2], width * reduces);
    for (int64_t k = 0; k < width; ++k) {
      const double a = in[0][at(0, k)], b = in[1][at(1, k)], c = in[2][at(2, k)];
      out.Expect(at(3, k), reduces                    ? total
                           : TakesIntegers(operation) ? Estimate{OfIntegers(operation, a, b, c)}
                                                      : OfFloats(operation, a, b, c));
    }
  }
  const Instruction program[] = {{Operation::kLoad, 0, {0}},
                                 {Operation::kLoad, 1, {1}},
                                 {Operation::kLoad, 2, {2}},
                                 {operation, 3, {0, 1, 2}},
                                 {Operation::kStore, 3, {3}}};
  checker.Check(RowProgram{3, shape, 4, reduces, program, 5, accesses.data()}, {&out});
}

}  // namespace

void SweepRows(Checker& checker) {
  for (auto i = int64_t(Operation::kSum); i <= int64_t(Operation::kMultiplyAdd); ++i) {
    const Operation operation = static_cast<Operation>(i);
    for (int64_t width : {1, 3, 8, 15, 16, 17, 32, 63, 64, 65, 200, 1024, 1030, 2100}) {
      CheckRows(checker, operation, 1 + (i + width) % 5, width);
    }
    CheckRows(checker, operation, 150, 70);
  }
}

}  // namespace bfc::tests
