// The custom-call targets, defined once for all back ends. Exported programs hold their names,
// operands and attributes, so those never change: a new meaning takes a new name.
//
// A Backend has:
//   Bind(binding)       appends its context: whatever else it needs from XLA
//   kTraits             an initializer_list of the handlers' xla::ffi::Traits
//   Run(context..., p)  solves each problem in problems.h, or throws

#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <stdexcept>
#include <string>

#include "ffi/arguments.h"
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

// Gives a back end's module `ffi_version` and `handlers()`.
template <class Backend>
void DefineHandlers(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", [] {
    nanobind::dict targets;
    targets["dense"] = Capsule<Backend, DenseBinding, CheckDense>();
    targets["int8"] = Capsule<Backend, Int8Binding, CheckInt8>();
    targets["quantized"] = Capsule<Backend, QuantizedBinding, CheckQuantized>();
    targets["bias_add"] = Capsule<Backend, BiasAddBinding, CheckBiasAdd>();
    targets["axpy"] = Capsule<Backend, AxpyBinding, CheckAxpy>();
    targets["bias_grad"] = Capsule<Backend, BiasGradBinding, CheckBiasGrad>();
    targets["axpy_grad"] = Capsule<Backend, AxpyGradBinding, CheckAxpyGrad>();
    return targets;
  });
}

}  // namespace bfc::ffi
