// The custom-call targets, described once for all back ends and for chains. Exported programs hold
// their names, operands and attributes, so those never change: a new meaning takes a new name.
// jax_biasfc/_runtime/kernels.py is the same list in Python, and a test holds the two together.

#pragma once

#include <string_view>

#include "ffi/arguments.h"
#include "ffi/attention_arguments.h"
#include "ffi/images.h"

namespace bfc::ffi {

// `kCheck` takes operands, then results, then attributes, and returns the problem that they make.
template <auto kCheck>
struct Target {
  static constexpr auto check = kCheck;
  std::string_view name;
  std::string_view parameters;  // a name for each of the check's, with spaces between
};

template <class Visit>
void ForEachTarget(Visit visit) {
  visit(Target<CheckDense>{"dense", "x w index b out transpose_w activation"});
  visit(Target<CheckInterleaved>{"interleaved", "x w index out heads transpose_w"});
  visit(Target<CheckScaled>{
      "scaled", "x w index scale_row scale zero_point out bits unsigned_codes transpose_w"});
  visit(Target<CheckInt8>{"int8", "x w index b scale out transpose_w activation rounding"});
  visit(Target<CheckZeroPoints>{"int8_zero_points",
                                "x w index b scale x_zero_point w_zero_point out_zero_point out "
                                "transpose_w activation rounding"});
  visit(Target<CheckQuantized>{
      "quantized",
      "x w w_scale w_zero_point index b out bits group_size sum_over_n quantize_x activation"});
  visit(Target<CheckQuantizedV2>{
      "quantized_v2",
      "x w w_scale w_zero_point w_offset w_block_scale w_block_offset w_exponent index b out "
      "packing table unsigned_codes group_size sum_over_n quantize_x activation"});
  visit(Target<CheckQuantizedRows>{
      "quantized_rows",
      "x w w_scale w_zero_point w_offset w_block_scale w_block_offset w_exponent index b out "
      "packing table unsigned_codes group_size activation"});
  visit(Target<CheckAttention>{"attention", "q k v " BFC_SIDE_NAMES " out totals program"});
  visit(Target<CheckAttentionGradient>{
      "attention_gradient", "q k v " BFC_SIDE_NAMES " out totals d_out d_q d_k d_v program"});
  visit(Target<CheckBiasAdd>{"bias_add", "x b out activation"});
  visit(Target<CheckAxpy>{"axpy", "x y scale out activation"});
  visit(Target<CheckBiasGrad>{"bias_grad", "g sums"});
  visit(Target<CheckAxpyGrad>{"axpy_grad", "g x scale sums dx"});
  visit(Target<CheckSetRows>{"set_rows", "array index values out"});
  visit(Target<CheckConvolution>{
      "convolution", "x w scale bias residual gate out windows w_strides groups activation"});
  visit(Target<CheckQuantizedConvolution>{
      "quantized_convolution",
      "x w w_scale w_zero_point w_offset w_block_scale w_block_offset w_exponent scale bias "
      "residual gate out windows w_strides groups activation packing table unsigned_codes "
      "group_size quantize_x"});
  visit(Target<CheckWeightGradient>{"weight_gradient", "x g out windows groups"});
  visit(Target<CheckMaxPool>{"max_pool", "x out windows padding"});
  visit(Target<CheckMaxPoolGradient>{"max_pool_gradient", "x g out windows"});
}

template <class Problem, class... Arguments>
Problem ProblemOf(Problem (*check)(Arguments...));

}  // namespace bfc::ffi
