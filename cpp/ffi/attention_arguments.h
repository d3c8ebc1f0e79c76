// Checks the calls of attention and of its gradient. No exported program holds either, so `program`
// may change from release to release. jax_biasfc/_fusion/attention/call.py writes it:
//
//   sizes     group_axes, axes, each axis's size, keys, width, value_width
//   options   scale, empty_rows_are_zero, feeds_gradient
//   counts    of sides, of tests, of the steps before the softmax, and of all steps
//   sides     for each the number of its operand among `sides`, or -1 for none, and a layout
//   tests     for each array, low, high, is_negated, or_next
//   steps     for each operation, value, array, origin, slope, first_test, end_test
//   layouts   of q, k, v, out and totals; for a gradient, then of d_out, d_q, d_k and d_v
//
// A float is its 32 bits. A layout is an offset, a stride for each axis, that of the keys, and a
// count of starts. A start is the number of an int32 among `sides`, its largest value, and a
// stride.

#pragma once

#include "attention.h"
#include "ffi/arguments.h"

namespace bfc::ffi {

// XLA and chains both want a fixed number of operands. Those that are not needed are absent.
#define BFC_SIDES(type)                                                                           \
  type side0, type side1, type side2, type side3, type side4, type side5, type side6, type side7, \
      type side8, type side9, type side10, type side11
#define BFC_SIDE_NAMES "side0 side1 side2 side3 side4 side5 side6 side7 side8 side9 side10 side11"

Attention CheckAttention(Buffer q, Buffer k, Buffer v, BFC_SIDES(Buffer), Result out, Result totals,
                         xla::ffi::Span<const int64_t> program);

AttentionGradient CheckAttentionGradient(Buffer q, Buffer k, Buffer v, BFC_SIDES(Buffer),
                                         Buffer out, Buffer totals, Buffer d_out, Result d_q,
                                         Result d_k, Result d_v,
                                         xla::ffi::Span<const int64_t> program);

}  // namespace bfc::ffi
