// jax_biasfc._cpu: hands out the CPU handlers, and a few facts about the build.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <initializer_list>

#include "cpu/huge_pages.h"
#include "cpu/run.h"
#include "ffi/handlers.h"

namespace bfc {
namespace {

std::atomic<const cpu::Kernels*> kernels{nullptr};
std::atomic<int64_t> max_threads{1};

class XlaPool final : public cpu::Pool {
 public:
  explicit XlaPool(xla::ffi::ThreadPool& pool) : pool_(pool) {}
  int size() const override { return std::clamp<int64_t>(pool_.num_threads(), 1, max_threads); }
  void Schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

 private:
  xla::ffi::ThreadPool& pool_;
};

struct CpuBackend {
  static constexpr std::initializer_list<xla::ffi::Traits> kTraits = {};

  template <class Binding>
  static auto Bind(Binding binding) {
    return std::move(binding).template Ctx<xla::ffi::ThreadPool>();
  }

  template <class Problem>
  static void Run(xla::ffi::ThreadPool& threads, const Problem& problem) {
    XlaPool pool(threads);
    cpu::Run(problem, *kernels, pool);
  }
};

}  // namespace
}  // namespace bfc

NB_MODULE(_cpu, module) {
  using namespace bfc;
  kernels = cpu::SupportedKernels().back();
  ffi::DefineHandlers<CpuBackend>(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* set : cpu::SupportedKernels()) names.push_back(set->name);
    return names;
  });
  module.def("configure", [](size_t instruction_set, int64_t threads, bool huge_pages) {
    cpu::UseHugePages(huge_pages);
    kernels = cpu::SupportedKernels().at(instruction_set);
    max_threads = std::max<int64_t>(threads, 1);
  });
}
