#include "tests/products.h"

#include <algorithm>
#include <cmath>

namespace bfc::tests {
namespace {

// Few rows, some, and many take different kernels, wherever the limits lie.
int64_t AnyRows(Random& r) { return r.Between(1, r.Pick({1, 4, 16, 48})); }

// The Euclidean length of each run of `depth`, leaving out what is not finite.
std::vector<double> Lengths(const std::vector<double>& values, int64_t runs, int64_t depth) {
  std::vector<double> lengths(runs);
  for (int64_t i = 0; i < runs; ++i) {
    double squares = 0;
    for (int64_t k = i * depth; k < (i + 1) * depth; ++k) {
      if (std::isfinite(values[k])) squares += values[k] * values[k];
    }
    lengths[i] = std::sqrt(squares);
  }
  return lengths;
}

}  // namespace

std::vector<Shape> ProductShapes(uint64_t seed) {
  Random r(seed);
  std::vector<Shape> shapes;
  for (int64_t rows = 1; rows <= 420; rows += rows < 68 ? 1 : r.Between(1, 48)) {
    const int64_t most = rows < 68 ? 140 : 70;
    shapes.push_back({rows, r.Between(1, most), r.Between(1, most)});
  }
  for (int64_t size = 1; size <= 132; ++size) {
    shapes.push_back({AnyRows(r), size, r.Between(1, 70)});
    shapes.push_back({AnyRows(r), r.Between(1, 70), size});
  }
  // Caches are split at powers of two.
  for (int64_t size = 256; size <= 8192; size *= 2) {
    shapes.push_back({AnyRows(r), size + r.Between(-1, 1), r.Between(1, 40)});
    shapes.push_back({AnyRows(r), size + r.Between(2, size / 2), r.Between(1, 40)});
    shapes.push_back({AnyRows(r), r.Between(1, 24), size + r.Between(-1, 70)});
  }
  for (int i = 0; i < 24; ++i) {
    const int64_t groups = r.Between(1, 6), x_groups = r.Pick<int64_t>({1, groups, 2, 3});
    shapes.push_back({AnyRows(r), r.Between(1, 90), r.Between(1, 90), groups,
                      groups % x_groups ? 1 : x_groups, i % 2 * r.Between(1, 4)});
    shapes.push_back({AnyRows(r), r.Between(1, 90), r.Between(1, 40), 1, 1, 0, true});
  }
  // Layers, products whose depth is sliced among threads, and some too deep for one pass.
  shapes.push_back({r.Between(1, 4), r.Between(400, 800), r.Between(500, 1100)});
  shapes.push_back({r.Between(5, 40), r.Between(260, 600), r.Between(200, 400)});
  shapes.push_back({r.Between(150, 260), r.Between(8, 40), r.Between(260, 600)});
  shapes.push_back({r.Between(1, 4), r.Between(3000, 9000), r.Between(20, 90), 2, 1, 2});
  shapes.push_back({r.Between(1, 3), r.Between(33000, 131071), r.Between(1, 9)});
  shapes.push_back({r.Between(1, 2), r.Between(16385, 20000), r.Between(1, 4), 8, 2});
  shapes.push_back({r.Between(180, 200), r.Between(5500, 7000), r.Between(1, 3)});
  shapes.push_back({r.Between(33, 128), r.Between(512, 560), r.Between(1, 30)});
  shapes.push_back({2, r.Between(16385, 17000), r.Between(65, 70)});
  shapes.insert(shapes.end(), {{0, 5, 7}, {3, 5, 0}, {3, 5, 7, 0}, {0, 0, 0}, {3, 0, 70, 2}});
  shapes.push_back({AnyRows(r), 0, r.Between(1, 20)});
  // Real layers are whole tiles, for which kernels may have paths of their own.
  shapes.push_back({1, 1024, 128, 1, 1, 0, false, true});
  shapes.push_back({r.Between(2, 16), 256, 128, 1, 1, 2, false, true});
  // With wide vectors, the kernels that do not pack take more rows, but only of a larger layer.
  shapes.push_back({r.Between(16, 64), r.Between(720, 800), r.Between(256, 270)});
  shapes.push_back({r.Between(20, 48), r.Between(24, 40), r.Between(1480, 1540)});
  shapes.push_back({r.Between(4, 7) * 4 + 1, r.Between(300, 360), r.Between(1, 40), 1, 1, 0, true});
  shapes.push_back({21, r.Between(210, 230), r.Between(1, 30), 1, 1, 0, false, true});
  shapes.push_back({21, r.Between(210, 230), r.Between(390, 410)});
  shapes.push_back({29, r.Between(18200, 18300), r.Between(1, 3)});
  // Mixtures of experts, whose groups are joined by matrix: a few each, all as one, and too many.
  shapes.push_back({1, r.Between(90, 130), r.Between(100, 130), 24, 12, 5, false, true});
  shapes.push_back({2, r.Between(90, 130), r.Between(100, 130), 6, 6, 1});
  shapes.push_back({1, r.Between(64, 70), r.Between(40, 50), 900, 900, 2});
  return shapes;
}

std::vector<Shape> TinyShapes(uint64_t seed) {
  Random r(seed);
  std::vector<Shape> shapes;
  const auto add = [&](int64_t rows, int64_t depth, int64_t columns) {
    const int64_t groups = r.Between(2, 3 + 12000 / (depth * std::max(rows, columns)));
    shapes.push_back({rows, depth, columns, groups, r.OneIn(4) ? 1 : groups, 0, r.OneIn(4)});
  };
  for (int64_t size = 1; size <= 18; ++size) {
    add(1, size, size);
    add(size, 1, size);
    add(r.Between(1, 5), r.Between(1, 70), r.Between(1, 2 * size));
    shapes.push_back({r.Between(2, 3000), size / 2 + 1, r.Pick({size / 2 + 1, r.Between(1, 9)})});
  }
  shapes.push_back({1, 3, 3, 40000, 40000});
  return shapes;
}

Array SetShape(Product& p, const Shape& shape, Random& random) {
  p.groups = shape.groups, p.x_groups = shape.x_groups, p.stack = shape.stack();
  p.rows = shape.rows, p.depth = shape.depth, p.columns = shape.columns;
  if (!shape.indexed_stack) return {};
  Array index(Type::kI32, p.groups);
  for (int64_t g = 0; g < p.groups; ++g) {
    index.Set(g, random.OneIn(8) ? random.Pick({INT32_MIN, INT32_MAX})
                                 : random.Between(-p.stack - 1, p.stack));
  }
  p.index = index.data<int32_t>();
  return index;
}

int64_t PickedMatrix(const Product& p, int64_t group) {
  const int64_t index = p.index ? p.index[group] : group;
  return std::clamp<int64_t>(index < 0 ? index + p.stack : index, 0, p.stack - 1);
}

void PlantAtEnds(Array& array, int64_t length, double value, Random& random) {
  const int64_t runs = array.size() / length;
  array.Set(random.Between(0, runs - 1) * length, value);
  array.Set(random.Between(1, runs) * length - 1, value);
}

Operands DenseOperands(const Product& p, const Array& x, const Array& w) {
  Operands operands = {std::vector<double>(x.size()), std::vector<double>(w.size()), {}};
  for (int64_t i = 0; i < x.size(); ++i) operands.x[i] = x[i];
  double* to = operands.w.data();
  for (int64_t start = 0; start < w.size(); start += p.depth * p.columns) {
    for (int64_t n = 0; n < p.columns; ++n) {
      for (int64_t k = 0; k < p.depth; ++k) {
        *to++ = w[start + (p.transpose_w ? n * p.depth + k : k * p.columns + n)];
      }
    }
  }
  return operands;
}

std::vector<Estimate> Multiply(const Product& p, const Operands& operands) {
  // The product of two lengths bounds the sum of the terms' sizes. The errors of terms with random
  // signs add up to a few roundings of that, however deep the product, while a lost term is larger.
  const double error = 8 * Epsilon(p.out.type);
  const auto x_lengths = Lengths(operands.x, p.x_groups * p.rows, p.depth);
  const auto w_lengths =
      Lengths(operands.w_size.empty() ? operands.w : operands.w_size, p.stack * p.columns, p.depth);
  std::vector<Estimate> sums;
  sums.reserve(p.groups * p.rows * p.columns);
  for (int64_t g = 0; g < p.groups; ++g) {
    const int64_t matrix = PickedMatrix(p, g);
    for (int64_t m = g % p.x_groups * p.rows, end = m + p.rows; m < end; ++m) {
      for (int64_t n = matrix * p.columns; n < (matrix + 1) * p.columns; ++n) {
        const double *x = operands.x.data() + m * p.depth, *w = operands.w.data() + n * p.depth;
        double sum = 0;
        for (int64_t k = 0; k < p.depth; ++k) sum += x[k] * w[k];
        sums.push_back({sum, error * x_lengths[m] * w_lengths[n]});
      }
    }
  }
  return sums;
}

Array ExpectFloats(Product& p, const Operands& operands, Result& out, Random& random) {
  p.out = out.array.output();
  const Type wide = Wide(p.out.type);
  Array bias;
  if (!random.OneIn(4)) {
    bias = Array(random.Pick({wide, Type::kF32, Type::kBF16, Type::kF16}), p.columns, random, 4);
  }
  p.bias = bias.input();
  // An activation can hide a wrong sum, so most cases have none.
  p.activation = static_cast<Activation>(random.OneIn(3) ? random.Between(1, 4) : 0);
  const std::vector<Estimate> sums = Multiply(p, operands);
  for (size_t i = 0; i < sums.size(); ++i) {
    const double b = bias.data() ? bias[i % p.columns] : 0;
    const Estimate z = {sums[i].value + b, sums[i].error + 2 * Epsilon(wide) * std::abs(b)};
    out.Expect(i, Activate(z, p.activation, wide));
  }
  return bias;
}

}  // namespace bfc::tests
