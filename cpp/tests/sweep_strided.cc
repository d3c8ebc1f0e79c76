// Strided products: operands in every layout, with repeats, groups and addends.

#include <algorithm>
#include <cmath>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

enum class Lying { kByRows, kByColumns, kScattered };

// A matrix for each group, in an array that holds no more than they reach.
struct MatrixLayout {
  int64_t strides[4], size = 1;  // two axes of groups, then rows and columns

  // No axis from `fixed` on repeats.
  MatrixLayout(const int64_t (&shape)[4], Lying lying, int fixed, Random& random) {
    int order[] = {3, 2, 1, 0};  // from the axis that lies last in memory
    if (lying == Lying::kByColumns || (lying == Lying::kScattered && random.OneIn(2))) {
      std::swap(order[0], order[1]);
    }
    // Groups may lie between the rows, as attention's heads do.
    if (random.OneIn(2)) std::swap(order[1], order[random.Between(2, 3)]);
    int64_t next = lying == Lying::kScattered ? random.Between(2, 3) : 1;
    for (int axis : order) {
      strides[axis] = axis < fixed && random.OneIn(axis < 2 ? 3 : 8) ? 0 : next;
      if (strides[axis]) next = next * shape[axis] + random.Pick({0, 0, 1, 5});
      size += strides[axis] * (shape[axis] - 1);
    }
  }

  int64_t At(int64_t outer, int64_t inner, int64_t row, int64_t column) const {
    return outer * strides[0] + inner * strides[1] + row * strides[2] + column * strides[3];
  }
  Matrices Over(const Array& array) const {
    return {array.data<float>(), {strides[0], strides[1]}, strides[2], strides[3]};
  }
};

void CheckStrided(Checker& checker, int64_t groups, int64_t rows, int64_t depth, int64_t columns,
                  Lying x_lies, Lying w_lies) {
  if (!checker.BeginOneOfMany(1.0 * groups * rows * depth * columns)) return;
  Random& random = checker.random;
  const int64_t outer = groups % 2 ? random.Pick<int64_t>({1, groups}) : 2, inner = groups / outer;
  const MatrixLayout xs({outer, inner, rows, depth}, x_lies, 4, random);
  const MatrixLayout ws({outer, inner, depth, columns}, w_lies, 4, random);
  const MatrixLayout outs({outer, inner, rows, columns}, Lying::kByRows, 0, random);
  const bool has_addend = !random.OneIn(3), in_place = has_addend && random.OneIn(2);
  const MatrixLayout addends =
      in_place ? outs : MatrixLayout({outer, inner, rows, columns}, Lying::kByRows, 3, random);
  Array x(Type::kF32, xs.size, random), w(Type::kF32, ws.size, random);
  for (Array* array : {&x, &w}) {
    if (!random.OneIn(6)) continue;
    const int64_t last = array->size() - 1;
    array->Set(random.Pick({last, random.Between(0, last)}), random.Pick<double>({NAN, INFINITY}));
  }
  // What lies between the rows of the result must keep its value.
  const Array before(Type::kF32, outs.size, random), apart(Type::kF32, addends.size, random);
  const Array& addend = in_place ? before : apart;
  Result out(Type::kF32, outs.size);
  out.initial = &before;
  for (int64_t i = 0; i < before.size(); ++i) out.Expect(i, {before[i]});

  for (int64_t i = 0; i < groups * rows * columns; ++i) {
    const int64_t column = i % columns, row = i / columns % rows, group = i / columns / rows;
    const int64_t a = group / inner, b = group % inner;
    const float* const left = x.data<float>() + xs.At(a, b, row, 0);
    const float* const right = w.data<float>() + ws.At(a, b, 0, column);
    double sum = has_addend ? addend[addends.At(a, b, row, column)] : 0, size = std::abs(sum);
    for (int64_t k = 0; k < depth; ++k) {
      const double term = double{left[k * xs.strides[3]]} * right[k * ws.strides[2]];
      sum += term, size += std::abs(term);
    }
    // Where an operand repeats along the depth, the roundings all go one way, so this is the bound
    // for the worst case.
    out.Expect(outs.At(a, b, row, column), {sum, (depth + 2) * Epsilon(Type::kF32) * size});
  }
  StridedProduct p = {{outer, inner}, rows, depth, columns, xs.Over(x), ws.Over(w), {}, {}};
  p.out = outs.Over(out.array);
  if (has_addend) p.addend = addends.Over(in_place ? out.array : apart);
  checker.Check(p, {&out});
}

}  // namespace

void SweepStrided(Checker& checker) {
  constexpr Lying kAll[] = {Lying::kByRows, Lying::kByColumns, Lying::kScattered};
  for (Lying x : kAll) {
    for (Lying w : kAll) {
      const auto check = [&](int64_t groups, int64_t rows, int64_t depth, int64_t columns) {
        CheckStrided(checker, groups, rows, depth, columns, x, w);
      };
      for (int64_t n = 1; n <= 70; ++n) {
        check(1 + n % 3, n, 1 + n * 7 % 20, 1 + n * 37 % 100);
        check(1 + n % 4, 1 + n * 5 % 17, n, 1 + n * 11 % 70);
        check(1 + n % 2, 1 + n % 2 * (n % 15), 1 + n * 3 % 40, n + n % 3 * 64);
      }
      for (int64_t depth : {255, 256, 257, 272, 511, 513, 1000})
        check(1, 1 + depth % 15, depth, 67);
      for (int64_t rows : {130, 193, 265, 385, 529, 700}) check(1, rows, 35, 65 + rows % 7);
      for (int64_t groups : {5, 6, 7, 14, 29, 30}) check(groups, 13, 40, 70);
      for (int64_t columns : {20, 64, 80, 128, 150, 300}) check(1, 1, 3000, columns);
      for (int64_t n = 1; n <= 16; ++n) check(40 + n % 2, 1 + n % 5, 1 + n % 9, n);
      // Threads share these by rows, by columns, or by both.
      for (int64_t rows : {1, 2, 25, 50, 150}) check(1 + rows % 4, rows, 270, 130 + rows % 3 * 95);
    }
  }
}

}  // namespace bfc::tests
