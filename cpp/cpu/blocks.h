// The parts of a problem that one call of a kernel computes, and the limits on their sizes.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "problems.h"

namespace bfc::cpu {

// Part of one group's product: some rows and columns, and a range of the depth.
struct Block {
  int64_t group, matrix;  // `matrix` is the position in the stack of weights
  int64_t row, rows;
  int64_t column, columns;
  int64_t k, depth;
};

// A block's running sums: `rows` rows of 4- or 8-byte words, `stride` words apart. Kernels may
// write past the last column, up to a multiple of `column_step`, or lay the words out as they like.
struct Sums {
  void* data;
  int64_t stride;
};

// How many columns a kernel needs in a block to be fast, which follows from how it reads weights.
enum class Reach {
  kAny,        // It reads each column's weights from end to end, so a few columns will do.
  kWide,       // It reads along rows of weights, or reuses part of x from column to column.
  kWholeRows,  // It relies on the hardware's prefetching, which is half as fast on half rows.
};

// The steps of one kind of product. Each is passed the `Product` subtype that it was chosen for.
// The arithmetic for one result depends on its block's rows and depth, and never on its columns.
struct ProductKernel {
  int word_bytes;
  int column_step, depth_step;  // blocks start at multiples of these
  // If not zero, blocks may start at multiples of this fraction of `column_step` too. Blocks so
  // narrow are slower, but they let a layer keep more threads busy.
  int finest_step;
  Reach reach;
  int short_depth;  // if not zero, blocks this shallow are as fast, and need less of x prepared
  int extra_rows;   // how many rows the kernel adds to a block's, in the prepared x and in the sums
  // Whether `accumulate` also does the work of `finish` for a block that has all of the depth. Its
  // sums are then only scratch space, and need not start as zeros.
  bool finishes_whole;
  // Rewrites the block's part of x in the form that `accumulate` reads.
  void (*prepare)(const Product&, const Block&, void* x);
  void (*accumulate)(const Product&, const Block&, const void* x, Sums);
  void (*add)(const void* from, void* to, int64_t words);
  // Applies the epilogue and stores the results.
  void (*finish)(const Product&, const Block&, Sums);
};

// `prepare` has room for `depth + depth / kPreparedShare + kPreparedPadding` words in each row, and
// for rows up to a multiple of kPreparedRowStep.
constexpr int kPreparedShare = 16, kPreparedPadding = 96;
constexpr int kPreparedRowStep = 16;

constexpr int kMaxBlockRows = 192;
// A wide kernel reads this many columns in a row if it can: a page or more, which prefetches well.
constexpr int64_t kMaxBlockColumns = 8192;

// Up to this many rows, blocks are kept small. The aim is that all temporaries together stay under
// 1/16 of the size of 2048 x 2048 weights.
constexpr int kFewRows = 16;

// The largest x, w or result, in elements, of one product for the `tiny` kernel.
constexpr int kTinyElements = 1024;
constexpr int kMaxTinyDepth = 64;

// Channelwise kernels keep up to this many per-element values or sums in L1.
constexpr int kSpan = 4096;

// Part of a `ChannelSum`: the elements `start + i * stride + j` of a group, for i < rows and
// j < width, that lie before `end`. `stride` is a multiple of `channels * inner`.
struct Patch {
  int64_t group, start, end, stride, rows, width;
};

}  // namespace bfc::cpu
