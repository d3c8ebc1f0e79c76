// A row program: elementwise steps and reductions along the last axis, over arrays of one shape.
// It is what lies between two products of a model, such as a norm, a softmax or a rotation.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "problems.h"

namespace bfc {

constexpr int kMaxRowRank = 6, kMaxRegisters = 160;
constexpr int64_t kMaxReducedWidth = 1 << 16;

// A register holds 32 bits for each element: a float32, an int32, or a truth value as 0 or 1.
// The operations are grouped by how many registers they read, and exported programs hold none.
// `_fusion/operations.py` lists them in the same order.
enum class Operation : int64_t {
  kConstant,  // from[0] holds its bits
  kLoad,      // from[0] is the number of an access

  kStore,  // writes no register: `to` is the number of an access
  kSum,    // of each row, which then has that value throughout
  kLargest,
  kRoundToBF16,
  kRoundToF16,
  kIntToFloat,
  kSqrt,
  kRsqrt,
  kExp,
  kLogistic,
  kTanh,
  kErf,
  kErfc,
  kLog,
  kLog1p,
  kExpm1,
  kSin,
  kCos,
  kFloor,

  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,  // one element at a time
  kMax,    // NaN wins, here and in kMin and kLargest
  kMin,
  kLess,
  kLessOrEqual,
  kEqual,
  kIntAdd,
  kIntSubtract,
  kIntMultiply,
  kIntMax,
  kIntMin,
  kIntLess,
  kIntLessOrEqual,
  kIntEqual,
  kAnd,
  kOr,
  kXor,

  kSelect,       // from[2] where from[0] is true, and otherwise from[1]
  kMultiplyAdd,  // from[0] * from[1] + from[2], rounded once where the CPU can
};

// The register that it writes is none of those that it reads.
struct Instruction {
  Operation operation;
  int64_t to, from[3];
};

// An array in memory, of any type but float64. Narrow floats are widened to float32 as they are
// loaded, and bytes to int32.
struct Access {
  void* data;
  Type type;
  const int64_t* strides;  // for each axis, in elements; zero where it repeats
};

// A program may store to an array that it loads only with the same strides, and only after the last
// use of that register, which may be the array itself.
struct RowProgram {
  int rank = 2;                    // from 2 to kMaxRowRank
  const int64_t* shape = nullptr;  // no size is zero
  int registers = 0;
  bool reduces = false;
  const Instruction* instructions = nullptr;
  int64_t length = 0;
  const Access* accesses = nullptr;
};

// Part of a row program's shape: some entries of its last two axes, and one of each other axis.
struct ProgramTile {
  const int64_t* first;  // along each axis
  int64_t rows, columns;
  int64_t register_words;     // in the scratch space, which has room for rows of whole vectors
  bool fetches_next = false;  // whether to prefetch the tile that follows it in memory
};

}  // namespace bfc
