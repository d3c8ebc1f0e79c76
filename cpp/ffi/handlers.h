// The custom-call targets, defined once for all back ends. Exported programs hold their names,
// operands and attributes, so those never change: a new meaning takes a new name.
//
// A Backend has:
//   Bind(binding)       appends its context: whatever else it needs from XLA
//   kTraits             an initializer_list of the handlers' xla::ffi::Traits
//   kSolves<Problem>    whether it has kernels for this problem from problems.h. If not, it gets no
//                       such target, and Python leaves those calls to XLA.
//   Run(context..., p)  solves each of those problems, or throws

#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <stdexcept>
#include <string>

#include "ffi/arguments.h"
#include "ffi/chains.h"
#include "xla/ffi/api/ffi.h"

namespace bfc::ffi {

inline auto DenseBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // w
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // b
      .Ret<Buffer>()
      .Attr<bool>("transpose_w")
      .Attr<int32_t>("activation");
}

inline auto InterleavedBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // w
      .Arg<Buffer>()  // index
      .Ret<Buffer>()
      .Attr<int64_t>("heads")
      .Attr<bool>("transpose_w");
}

inline auto ScaledBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // codes
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // scale_row
      .Arg<Buffer>()  // scale
      .Arg<Buffer>()  // zero_point
      .Ret<Buffer>()
      .Attr<int32_t>("bits")
      .Attr<bool>("unsigned_codes")
      .Attr<bool>("transpose_w");
}

inline auto Int8Binding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // w
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // b
      .Arg<Buffer>()  // scale
      .Ret<Buffer>()
      .Attr<bool>("transpose_w")
      .Attr<int32_t>("activation")
      .Attr<int32_t>("rounding");
}

inline auto ZeroPointBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // w
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // b
      .Arg<Buffer>()  // scale
      .Arg<Buffer>()  // x_zero_point
      .Arg<Buffer>()  // w_zero_point
      .Arg<Buffer>()  // out_zero_point
      .Ret<Buffer>()
      .Attr<bool>("transpose_w")
      .Attr<int32_t>("activation")
      .Attr<int32_t>("rounding");
}

inline auto QuantizedBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // codes
      .Arg<Buffer>()  // scale
      .Arg<Buffer>()  // zero_point
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // b
      .Ret<Buffer>()
      .Attr<int32_t>("bits")
      .Attr<int64_t>("group_size")  // 0 for one scale for each output
      .Attr<bool>("sum_over_n")
      .Attr<bool>("quantize_x")
      .Attr<int32_t>("activation");
}

inline auto QuantizedV2Binding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // codes
      .Arg<Buffer>()  // scale
      .Arg<Buffer>()  // zero_point
      .Arg<Buffer>()  // offset
      .Arg<Buffer>()  // block_scale
      .Arg<Buffer>()  // block_offset
      .Arg<Buffer>()  // exponent
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // b
      .Ret<Buffer>()
      .Attr<int32_t>("packing")
      .Attr<xla::ffi::Span<const int8_t>>("table")
      .Attr<bool>("unsigned_codes")
      .Attr<int64_t>("group_size")  // 0 for one scale for each output
      .Attr<bool>("sum_over_n")
      .Attr<bool>("quantize_x")
      .Attr<int32_t>("activation");
}

inline auto BiasAddBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // b
      .Ret<Buffer>()
      .Attr<int32_t>("activation");
}

inline auto AxpyBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // x
      .Arg<Buffer>()  // y
      .Arg<Buffer>()  // scale
      .Ret<Buffer>()
      .Attr<int32_t>("activation");
}

inline auto BiasGradBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()   // g
      .Ret<Buffer>();  // sums
}

inline auto AxpyGradBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()   // g
      .Arg<Buffer>()   // x
      .Arg<Buffer>()   // scale
      .Ret<Buffer>()   // sums
      .Ret<Buffer>();  // dx
}

inline auto SetRowsBinding() {
  return xla::ffi::Ffi::Bind()
      .Arg<Buffer>()  // array
      .Arg<Buffer>()  // index
      .Arg<Buffer>()  // values
      .Ret<Buffer>();
}

// No exported program holds this one, so its program may change from release to release.
inline auto ChainBinding() {
  return xla::ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("steps")
      .Attr<xla::ffi::Span<const int64_t>>("program");
}

// A function of XLA's arguments that checks them with `check` and runs the problem they make.
template <class Backend, class Problem, class... Arguments>
auto CheckAndRun(Problem (*check)(Arguments...)) {
  using xla::ffi::Error;
  return [check](Arguments... arguments, auto... context) {
    try {
      Backend::Run(context..., check(arguments...));
      return Error::Success();
    } catch (const std::invalid_argument& error) {
      return Error::InvalidArgument(std::string("jax_biasfc: ") + error.what());
    } catch (const std::exception& error) {
      return Error::Internal(std::string("jax_biasfc: ") + error.what());
    }
  };
}

template <class Backend, auto kBinding, auto kCheck>
nanobind::capsule Capsule() {
  XLA_FFI_Handler* entry = [](XLA_FFI_CallFrame* frame) {
    static const auto* handler =
        Backend::Bind(kBinding()).To(CheckAndRun<Backend>(kCheck), Backend::kTraits).release();
    return handler->Call(frame);
  };
  return nanobind::capsule(reinterpret_cast<void*>(entry));
}

template <class Problem, class... Arguments>
Problem ProblemOf(Problem (*check)(Arguments...));

// Adds a target to `targets`, if the back end solves its problem.
template <class Backend, auto kBinding, auto kCheck>
void Offer(nanobind::dict& targets, const char* name) {
  if constexpr (Backend::template kSolves<decltype(ProblemOf(kCheck))>) {
    targets[name] = Capsule<Backend, kBinding, kCheck>();
  }
}

// Gives a back end's module `ffi_version` and `handlers()`.
template <class Backend>
void DefineHandlers(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", [] {
    nanobind::dict targets;
    Offer<Backend, DenseBinding, CheckDense>(targets, "dense");
    Offer<Backend, InterleavedBinding, CheckInterleaved>(targets, "interleaved");
    Offer<Backend, ScaledBinding, CheckScaled>(targets, "scaled");
    Offer<Backend, Int8Binding, CheckInt8>(targets, "int8");
    Offer<Backend, ZeroPointBinding, CheckZeroPoints>(targets, "int8_zero_points");
    Offer<Backend, QuantizedBinding, CheckQuantized>(targets, "quantized");
    Offer<Backend, QuantizedV2Binding, CheckQuantizedV2>(targets, "quantized_v2");
    Offer<Backend, BiasAddBinding, CheckBiasAdd>(targets, "bias_add");
    Offer<Backend, AxpyBinding, CheckAxpy>(targets, "axpy");
    Offer<Backend, BiasGradBinding, CheckBiasGrad>(targets, "bias_grad");
    Offer<Backend, AxpyGradBinding, CheckAxpyGrad>(targets, "axpy_grad");
    Offer<Backend, SetRowsBinding, CheckSetRows>(targets, "set_rows");
    Offer<Backend, ChainBinding, CheckChain>(targets, "chain");
    return targets;
  });
}

}  // namespace bfc::ffi
