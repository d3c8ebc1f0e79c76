// The single-threaded pieces of attention that each instruction set provides.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "attention.h"

namespace bfc::cpu {

// Scores exist for one tile at a time: this many keys, by this many rows at most.
constexpr int kTileKeys = 64, kTileRows = 64;
// With up to this many rows in a group, lanes run along the width and the keys, not along rows.
constexpr int kFewAttentionRows = 12;

// An added array hides a key where it is no more than this.
constexpr float kHidingBias = -1e8f;

// Which keys may be skipped. Once a row has seen the others, their weight is known to be zero if
// its largest score is between `floor` and `roof`. If it is not, the row starts again on all keys.
struct Hiding {
  uint32_t steps = 0;  // a bit for each step that can hide a key
  float floor = 0, roof = 0;
};

struct Keys {
  int64_t begin, end;
};

// Rows are numbered through all groups. A block has rows of one group, or with few rows in each,
// all rows of some groups that have the same masks.
struct AttentionBlock {
  int64_t row, rows;
  Keys keys;
  // The first row and key of the block that this thread is likely to run next, to prefetch.
  int64_t next_row, next_key;
};

// What a row knows after some of its keys is `value_width` sums, and then these two.
constexpr int kPartialLargest = 0, kPartialSum = 1, kPartialTotals = 2;

struct AttentionKernels {
  // The scratch space that the others need for a block of so many rows.
  int64_t (*scratch_bytes)(const Attention&, int64_t rows, bool is_gradient);
  // The block's keys, less some at each end that none of its rows sees.
  Keys (*visible)(const Attention&, const Hiding&, const AttentionBlock&, void* scratch);
  // With `partial`, leaves there what each row knows after the block's keys. Without it, the block
  // must have all keys that `visible` gives, and its results are stored.
  void (*attend)(const Attention&, const Hiding&, const AttentionBlock&, float* partial,
                 void* scratch);
  // Joins `count` partial results of a block, which lie `stride` floats apart, and stores them.
  // Returns false if the keys that were skipped might matter.
  bool (*merge)(const Attention&, const Hiding&, const AttentionBlock&, float* partial,
                int64_t count, int64_t stride, void* scratch);
  // Adds the block's terms to the gradients. The flags say which of those hold nothing yet.
  void (*gradient)(const AttentionGradient&, const Hiding&, const AttentionBlock&, bool starts_rows,
                   bool starts_keys, void* scratch);
};

}  // namespace bfc::cpu
