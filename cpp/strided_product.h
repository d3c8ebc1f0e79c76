// A product of float32 arrays that lie in cache, in whatever layout the steps before have left
// them. It is what training and recurrences consist of. Only chains have it.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

namespace bfc {

// A matrix for each group. Strides count elements, and are zero where the array repeats.
struct Matrices {
  float* data = nullptr;
  int64_t group_strides[2] = {}, row_stride = 0, column_stride = 0;
};

// out = addend + x . w, for each group. No size is zero. `addend` is optional, and may be `out`
// itself. Both have a column stride of 1, and `out` overlaps nothing else.
struct StridedProduct {
  int64_t groups[2] = {1, 1}, rows = 1, depth = 1, columns = 1;
  Matrices x, w, addend, out;
};

// Blocks start at multiples of this many columns, which is whole tiles on every instruction set.
constexpr int kStridedPanel = 64;

// Part of a `StridedProduct`: the same rows and columns of some groups in a row.
struct StridedBlock {
  int64_t group, groups, row, rows, column, columns;
};
// The most rows in a block, and the room that its kernel needs for copies of x and w.
constexpr int kStridedRows = 264, kStridedDepth = 256;
constexpr int kStridedScratchFloats = kStridedDepth * (kStridedPanel + kStridedRows + 32);

}  // namespace bfc
