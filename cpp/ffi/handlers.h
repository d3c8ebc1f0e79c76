// Makes XLA's handlers for the targets in targets.h, for any back end.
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
#include <type_traits>

#include "ffi/chains.h"
#include "ffi/targets.h"
#include "xla/ffi/api/ffi.h"

namespace bfc::ffi {

inline std::string TakeWord(std::string_view& words) {
  const std::string_view word = words.substr(0, words.find(' '));
  words.remove_prefix(std::min(word.size() + 1, words.size()));
  return std::string(word);
}

template <class Binding, class Finish>
auto BindAll(Binding&& binding, std::string_view, Finish finish) {
  return finish(std::move(binding));
}

// Appends to `binding` what each of a check's parameters stands for. A binding cannot be copied
// or moved, so the last one is handed to `finish`.
template <class First, class... Rest, class Binding, class Finish>
auto BindAll(Binding&& binding, std::string_view names, Finish finish) {
  [[maybe_unused]] const std::string name = TakeWord(names);
  if constexpr (std::is_same_v<First, Buffer>) {
    return BindAll<Rest...>(std::move(binding).template Arg<Buffer>(), names, finish);
  } else if constexpr (std::is_same_v<First, Result>) {
    return BindAll<Rest...>(std::move(binding).template Ret<Buffer>(), names, finish);
  } else if constexpr (std::is_same_v<First, xla::ffi::RemainingArgs>) {
    return BindAll<Rest...>(std::move(binding).RemainingArgs(), names, finish);
  } else if constexpr (std::is_same_v<First, xla::ffi::RemainingRets>) {
    return BindAll<Rest...>(std::move(binding).RemainingRets(), names, finish);
  } else {
    return BindAll<Rest...>(std::move(binding).template Attr<First>(name), names, finish);
  }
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

template <class Backend, class Problem, class... Arguments>
const auto* HandlerOf(Problem (*check)(Arguments...), std::string_view names) {
  return BindAll<Arguments...>(xla::ffi::Ffi::Bind(), names, [check](auto&& binding) {
    return Backend::Bind(std::move(binding))
        .To(CheckAndRun<Backend>(check), Backend::kTraits)
        .release();
  });
}

// Adds a target to `handlers`, if the back end solves its problem.
template <class Backend, auto kCheck>
void Offer(nanobind::dict& handlers, Target<kCheck> target) {
  if constexpr (Backend::template kSolves<decltype(ProblemOf(kCheck))>) {
    static const auto* handler = HandlerOf<Backend>(kCheck, target.parameters);
    XLA_FFI_Handler* entry = [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
    handlers[std::string(target.name).c_str()] = nanobind::capsule(reinterpret_cast<void*>(entry));
  }
}

// A parameter's kind, or an attribute's type by NumPy's name. That of an array ends in [].
template <class T>
std::string KindOf() {
  if constexpr (std::is_same_v<T, Buffer> || std::is_same_v<T, Result>) {
    return std::is_same_v<T, Buffer> ? "operand" : "result";
  } else if constexpr (std::is_same_v<T, bool>) {
    return "bool";
  } else if constexpr (std::is_arithmetic_v<T>) {
    return (std::is_integral_v<T> ? "int" : "float") + std::to_string(8 * sizeof(T));
  } else {
    return KindOf<std::decay_t<decltype(*std::declval<T>().begin())>>() + "[]";
  }
}

template <class Problem, class... Arguments>
nanobind::tuple SignatureOf(Problem (*)(Arguments...), std::string_view names) {
  nanobind::list parameters;
  (parameters.append(nanobind::make_tuple(TakeWord(names).c_str(), KindOf<Arguments>().c_str())),
   ...);
  return nanobind::make_tuple(parameters, std::is_constructible_v<ChainProblem, Problem>);
}

// Gives a back end's module `ffi_version`, `handlers()` and `signatures()`. The last has, for each
// target, the name and kind of each parameter, and whether chains run it.
template <class Backend>
void DefineHandlers(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", [] {
    nanobind::dict handlers;
    ForEachTarget([&](auto target) { Offer<Backend>(handlers, target); });
    // No exported program holds this one, so its program may change from release to release.
    Offer<Backend>(handlers, Target<CheckChain>{"chain", "operands results steps program"});
    return handlers;
  });
  module.def("signatures", [] {
    nanobind::dict signatures;
    ForEachTarget([&](auto target) {
      signatures[std::string(target.name).c_str()] = SignatureOf(target.check, target.parameters);
    });
    return signatures;
  });
}

}  // namespace bfc::ffi
