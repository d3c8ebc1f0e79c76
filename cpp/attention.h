// Attention as one problem: softmax(steps(q . k)) . v, with no array of scores.
//
// Its shape is some axes of groups, then some axes of rows, and the keys. A row is one query of one
// head. The rows of a group all read the same keys and values.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "problems.h"

namespace bfc {

constexpr int kMaxAttentionAxes = 6;
constexpr int kMaxScoreSteps = 8, kMaxTests = 12, kMaxSideArrays = 24;

// An array that is read or written where it lies. Strides and the offset count elements. Where it
// has a width, as q, k and v have, the elements along that are neighbours.
struct Spread {
  void* data = nullptr;  // With none, a side array is int32, and each entry is its own offset.
  Type type = Type::kF32;
  int64_t offset = 0;
  int64_t strides[kMaxAttentionAxes] = {};
  int64_t key_stride = 0;
};

// Side arrays are the operands of masks and biases, and are named by their place in `sides`. Their
// key stride is 0 or 1. One `by row` is the same for all keys, and one `by key` for all rows of a
// group, with a key stride of 1.

// Whether a row sees a key. Without `low` and `high`, it does where `array` is not zero. With them,
// all three are int32, `array` is by key and the others by row. Then it does if counting up from
// `low` reaches the key's entry no later than `high`. The count wraps around, as sums of int32 do.
struct Test {
  int array = 0, low = -1, high = -1;
  bool is_negated = false;
  bool or_next = false;  // A run of tests that this joins passes if any of them does.
};

enum class ScoreOperation {
  kScale,           // s * value
  kTanh,            // tanh(s) * value; at most one
  kAdd,             // s + array
  kMultiply,        // s * array
  kAddDistance,     // s + slope * (array - origin), with `array` by key and the others by row
  kAddAbsDistance,  // s + slope * |array - origin|
  kReplaceHidden,   // `value`, where the tests do not all pass
  kAddToHidden,     // s + value there
};

// `array` and `origin` of a distance are both int32 or both float32, and `slope` is float32. Other
// arrays are floats of up to 32 bits, or int8.
struct ScoreStep {
  ScoreOperation operation = ScoreOperation::kScale;
  float value = 0;
  int array = -1, origin = -1, slope = -1;
  int first_test = 0, end_test = 0;
};

// The scores are `scale` times q . k, and then go through the first `score_steps` steps. The other
// steps apply to the softmax of those, as dropout does: they scale, multiply, or replace by zero.
//
// Keys that the steps hide from a row are not read, unless their weight might be more than zero.
// cpu/attention_plan.h says how that is judged.
struct Attention {
  int group_axes = 0, axes = 0;
  int64_t shape[kMaxAttentionAxes] = {};
  int64_t groups = 1, rows = 1;                  // the products of those parts of the shape
  int64_t keys = 0, width = 0, value_width = 0;  // No size is zero.
  float scale = 1;
  Spread q, k, v;  // floats of up to 32 bits
  Spread out;      // float32
  // Optional: two float32 for each row, its largest score, and its sum of e^(score - largest).
  Spread totals;
  // A row whose scores are all -inf is NaN, unless this is set.
  bool empty_rows_are_zero = false;
  // A gradient computes the scores again, and must get the bits that the totals came from.
  bool feeds_gradient = false;
  int score_steps = 0, step_count = 0, side_count = 0;
  ScoreStep steps[kMaxScoreSteps];
  Test tests[kMaxTests];
  Spread sides[kMaxSideArrays];
};

// Reads `out` and `totals`, as the same `Attention` wrote them. Each gradient is float32, and is
// optional. Those of k and v are summed over the rows of a group.
struct AttentionGradient : Attention {
  Spread d_out;  // floats of up to 32 bits
  Spread d_q, d_k, d_v;
};

}  // namespace bfc
