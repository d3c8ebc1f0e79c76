// Products with interleaved matrices, and updates of rows.

#include <cmath>

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

void CheckInterleaved(Checker& checker, int64_t positions, int64_t width, bool transpose_w) {
  if (!checker.BeginOneOfMany(100.0 * positions * width, positions == 300)) return;
  Random& random = checker.random;
  InterleavedProduct p;
  Shape shape = {random.Between(1, 9), transpose_w ? width : positions,
                 transpose_w ? positions : width, random.Between(1, 3)};
  shape.indexed_stack = random.Between(0, 2);
  const Array index = SetShape(p, shape, random);
  p.heads = random.Between(1, 4), p.transpose_w = transpose_w;
  p.groups *= p.heads, p.x_groups = random.Pick({p.groups, p.heads, shape.groups});
  const Type type = random.Pick({Type::kF32, Type::kBF16, Type::kF16, Type::kI8});
  Array x(Type::kF32, p.x_groups * p.rows * p.depth, random);
  Array w(type, p.stack * positions * p.heads * width, random);
  if (type != Type::kI8 && w.size() && random.OneIn(4)) PlantAtEnds(w, width, INFINITY, random);
  Result out(Type::kF32, p.groups * p.rows * p.columns);
  p.x = x.input(), p.w = w.input(), p.out = out.array.output();

  // The oracle gets a plain matrix for each group.
  Product plain = p;
  plain.stack = p.groups, plain.index = nullptr;
  Array matrices(type, p.groups * positions * width);
  for (int64_t g = 0, to = 0; g < p.groups; ++g) {
    const int64_t entry = PickedMatrix(p, g / p.heads);
    for (int64_t i = entry * positions; i < (entry + 1) * positions; ++i) {
      for (int64_t j = 0; j < width; ++j)
        matrices.Set(to++, w[(i * p.heads + g % p.heads) * width + j]);
    }
  }
  const std::vector<Estimate> sums = Multiply(plain, DenseOperands(plain, x, matrices));
  for (size_t i = 0; i < sums.size(); ++i) out.Expect(i, sums[i]);
  checker.Check(p, {&out});
}

void CheckRowUpdate(Checker& checker, int64_t count, bool in_place) {
  if (!checker.Begin(count)) return;
  Random& random = checker.random;
  const int64_t rows = random.Between(1, 6), width = random.Between(1, 40);
  const Array array(Type::kBF16, rows * width, random), values(Type::kBF16, count * width, random);
  Array index(Type::kI32, count);
  Result out(Type::kBF16, array.size());
  for (int64_t i = 0; i < array.size(); ++i) out.Expect(i, {array[i]});
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = random.Between(-1, rows);
    index.Set(i, row);
    for (int64_t j = 0; j < width && row >= 0 && row < rows; ++j) {
      out.Expect(row * width + j, {values[i * width + j]});
    }
  }
  if (in_place) out.initial = &array;
  const RowUpdate p = {rows,
                       2 * width,
                       count,
                       in_place ? out.array.data() : array.data(),
                       index.data<int32_t>(),
                       values.data(),
                       out.array.data()};
  checker.Check(p, {&out});
}

}  // namespace

void SweepCache(Checker& checker) {
  for (bool option : {false, true}) {
    for (int64_t size = 0; size <= 70; ++size) {
      CheckInterleaved(checker, size, 1 + size * 37 % 100, option);
      CheckInterleaved(checker, 1 + size * 37 % 100, size, option);
    }
    for (int64_t positions : {300, 1025, 4000}) CheckInterleaved(checker, positions, 64, option);
    for (int64_t count = 0; count < 8; ++count) CheckRowUpdate(checker, count, option);
  }
}

}  // namespace bfc::tests
