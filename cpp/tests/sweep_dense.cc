// Products of floats with float or int8 weights.

#include "tests/checker.h"
#include "tests/products.h"

namespace bfc::tests {
namespace {

void CheckDense(Checker& checker, const Shape& shape, Type wide, Type w_type, bool transpose_w,
                bool both_narrow = false) {
  if (!checker.BeginOneOfMany(shape.work(), shape.always)) return;
  Random& random = checker.random;
  DenseProduct p;
  const Array index = SetShape(p, shape, random);
  p.transpose_w = transpose_w;
  const Type x_type =
      both_narrow ? w_type : random.Pick({wide, Type::kF32, Type::kBF16, Type::kF16});
  Array x(x_type, p.x_groups * p.rows * p.depth, random, w_type == Type::kI8 ? 0x1p-7 : 1);
  Array w(w_type, p.stack * p.depth * p.columns, random);
  if (shape.non_finite && (w_type == Type::kI8 || random.OneIn(2))) {
    PlantAtEnds(x, p.depth, INFINITY, random);
  } else if (shape.non_finite) {
    PlantAtEnds(w, transpose_w ? p.depth : p.columns, INFINITY, random);
  }
  p.x = x.input(), p.w = w.input();
  // A narrow result hides small errors, so most are wide.
  const bool narrow = wide == Type::kF32 && random.OneIn(3);
  Result out(narrow ? random.Pick({Type::kBF16, Type::kF16}) : wide, p.groups * p.rows * p.columns);
  const Array bias = ExpectFloats(p, DenseOperands(p, x, w), out, random);
  checker.Check(p, {&out});
}

}  // namespace

void SweepDense(Checker& checker) {
  uint64_t seed = 0;
  for (Type wide : {Type::kF32, Type::kF64}) {
    for (Type w : {Type::kF32, Type::kBF16, Type::kF16, Type::kI8, Type::kF64}) {
      if (w == Type::kF64 && wide != Type::kF64) continue;
      for (bool transpose_w : {false, true}) {
        for (auto shapes : {ProductShapes, TinyShapes}) {
          for (const Shape& shape : shapes(++seed)) {
            CheckDense(checker, shape, wide, w, transpose_w);
          }
        }
      }
    }
  }
  // Two sides of bfloat16 may have kernels of their own.
  for (bool transpose_w : {false, true}) {
    for (const Shape& shape : ProductShapes(++seed)) {
      CheckDense(checker, shape, Type::kF32, Type::kBF16, transpose_w, true);
    }
  }
}

}  // namespace bfc::tests
