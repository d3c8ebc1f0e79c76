// Products with codes that lie as a dense matrix does, and a table of scales.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

void CheckScaled(Checker& checker, Shape shape, int bits, bool transpose_w) {
  int64_t& width = transpose_w ? shape.depth : shape.columns;
  width += bits == 4 && width % 2;
  if (!shape.depth || !shape.columns || !checker.BeginOneOfMany(shape.work(), shape.always)) return;
  Random& random = checker.random;
  ScaledProduct p;
  const Array index = SetShape(p, shape, random);
  const int64_t height = p.depth * p.columns / width;
  p.transpose_w = transpose_w, p.bits = bits, p.unsigned_codes = random.OneIn(3);
  p.scale_rows = random.Between(1, 5);
  p.scale_columns = width / std::gcd(width, random.Pick<int64_t>({1, 1, 6, 32, width}));
  const auto floats = {Type::kF32, Type::kBF16, Type::kF16};
  const Array x(random.Pick(floats), p.x_groups * p.rows * p.depth, random);
  const Array codes(Type::kU8, p.stack * height * width * bits / 8, random);
  const Array scale(random.Pick(floats), p.scale_rows * p.scale_columns, random);
  Array zero, scale_row(Type::kI32, p.groups * height);
  if (random.OneIn(2)) zero = Array(random.Pick({Type::kI8, Type::kF32}), scale.size(), random, 8);
  const int run = random.Pick({1, 5, 40});
  for (int64_t i = 0; i < scale_row.size(); ++i) {
    scale_row.Set(i, i && !random.OneIn(run) ? scale_row[i - 1] : random.Between(-1, p.scale_rows));
  }
  Result out(random.Pick({Type::kF32, Type::kF32, Type::kBF16}), p.groups * p.rows * p.columns);
  p.x = x.input(), p.w = {codes.data(), Type::kI8}, p.out = out.array.output();
  p.scale = scale.input(), p.zero_point = zero.input(), p.scale_row = scale_row.data<int32_t>();

  // The oracle gets a matrix of weights for each group.
  Product plain = p;
  plain.stack = p.groups, plain.index = nullptr;
  Array weights(Type::kF64, p.groups * height * width), sizes(Type::kF64, weights.size());
  for (int64_t row = 0; row < p.groups * height; ++row) {
    const int64_t first = (PickedMatrix(p, row / height) * height + row % height) * width;
    const int64_t table_row = std::clamp<int64_t>(scale_row[row], 0, p.scale_rows - 1);
    for (int64_t j = 0; j < width; ++j) {
      const int64_t bit = (first + j) * bits;
      int code = static_cast<int>(codes[bit / 8]) >> bit % 8 & ((1 << bits) - 1);
      if (!p.unsigned_codes && code >> (bits - 1)) code -= 1 << bits;
      const int64_t at = table_row * p.scale_columns + j / (width / p.scale_columns);
      const double z = zero.data() ? zero[at] : 0, middle = p.unsigned_codes << bits;
      weights.Set(row * width + j, (code - z) * scale[at]);
      sizes.Set(row * width + j, (std::abs(code) + std::abs(z) + middle) * scale[at]);
    }
  }
  Operands operands = DenseOperands(plain, x, weights);
  operands.w_size = DenseOperands(plain, x, sizes).w;
  const std::vector<Estimate> sums = Multiply(plain, operands);
  for (size_t i = 0; i < sums.size(); ++i) out.Expect(i, sums[i]);
  checker.Check(p, {&out});
}

}  // namespace

void SweepScaled(Checker& checker) {
  uint64_t seed = 0;
  for (int bits : {8, 4}) {
    for (bool transpose_w : {false, true}) {
      for (const Shape& shape : ProductShapes(++seed))
        CheckScaled(checker, shape, bits, transpose_w);
    }
  }
}

}  // namespace bfc::tests
