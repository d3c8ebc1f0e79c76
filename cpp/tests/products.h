// The shapes and the oracle that all kinds of product share.

#pragma once

#include <functional>
#include <vector>

#include "tests/arrays.h"

namespace bfc::tests {

struct Shape {
  int64_t rows, depth, columns;
  int64_t groups = 1, x_groups = 1;
  int64_t indexed_stack = 0;  // if not zero, each group picks its matrix from a stack this high
  bool non_finite = false;    // plant infinity or NaN at the ends of rows, next to others' tails
  bool always = false;        // even in a light sweep

  int64_t stack() const { return indexed_stack ? indexed_stack : groups; }
  double work() const { return 1.0 * groups * rows * depth * columns; }
};

// Every small number of rows, depth and columns, and a sample of larger and odder shapes. Each seed
// fills in the other sizes differently.
std::vector<Shape> ProductShapes(uint64_t seed);
// Many groups of matrices that are a few elements across.
std::vector<Shape> TinyShapes(uint64_t seed);

// Sets the sizes in `p`. Returns the index that `p` then points to, if the shape has one.
Array SetShape(Product& p, const Shape& shape, Random& random);

// The matrix of the stack that an entry of the index stands for.
int64_t PickedMatrix(const Product& p, int64_t group);

// Sets the first element of one run of `length` elements and the last of another, in their parts
// of the array. Only the results that depend on those two may change.
void PlantAtEnds(Array& array, int64_t length, double value, Random& random);

// Both operands as float64, with the depth last.
struct Operands {
  std::vector<double> x;  // [x_groups, rows, depth]
  std::vector<double> w;  // [stack, columns, depth]
  // If not empty, the size of the terms that a kernel may add up in place of each weight.
  std::vector<double> w_size;
};
Operands DenseOperands(const Product& p, const Array& x, const Array& w);

// Each sum of the product, before its epilogue. The error is what rounding in the wide type gives.
std::vector<Estimate> Multiply(const Product& p, const Operands& operands);

// Picks a bias, if any, and an activation, and expects the float result of all that.
Array ExpectFloats(Product& p, const Operands& operands, Result& out, Random& random);

}  // namespace bfc::tests
