// Decides how a product is cut into tasks, and how many threads share them. run_product.cc then
// carries the plan out.

#pragma once

#include <cstdint>

#include "cpu/blocks.h"

namespace bfc::cpu {

// All that decides the order of the additions. It depends on the shapes alone, so that results do
// not change with the number of threads.
struct Split {
  int64_t rows;    // in a block
  int64_t slices;  // parts of the depth that are summed apart, and added in order at the end
  int64_t slice_depth;
  int64_t depth;  // in a block
};

// A task is some columns of one slice of one block of rows of one group. Tasks are numbered with
// the columns running fastest, so a thread can compute neighbours that it claims as one block.
struct Plan {
  Split split;
  int64_t row_blocks;
  int64_t task_columns;  // the width of a task
  int64_t column_tasks;  // how many tasks it takes to cover the columns
  int64_t max_columns;   // the most in a block, which is a whole number of tasks
  int64_t tasks;
  int threads;
  bool is_brief;  // for ParallelFor
};

// The position in the stack of the weights that entry `group` of the index picks.
int64_t MatrixOf(const Product& p, int64_t group);

// The most rows in a block. The kernel is chosen by this, before the plan is made.
int64_t BlockRows(const Product& p);

// How many threads the product is worth, of `available`. A weight takes `weight_bytes`.
int ThreadsFor(const Product& p, double weight_bytes, int available);

// The product must not be empty.
Plan PlanFor(const Product& p, const ProductKernel& kernel, double weight_bytes, int available);

}  // namespace bfc::cpu
