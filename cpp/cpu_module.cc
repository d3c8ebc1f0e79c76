// jax_biasfc._cpu: hands out the CPU handlers, and a few facts about the build.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <atomic>
#include <initializer_list>

#include "cpu/cores.h"
#include "cpu/huge_pages.h"
#include "cpu/run.h"
#include "cpu/targets.h"
#include "ffi/handlers.h"

namespace bfc {
namespace {

std::atomic<const cpu::Kernels*> kernels{nullptr};
std::atomic<int64_t> max_threads{1};
std::atomic<bool> within_cores{true};

class XlaPool final : public cpu::Pool {
 public:
  explicit XlaPool(xla::ffi::ThreadPool& pool)
      : pool_(pool), size_(std::clamp<int64_t>(pool.num_threads(), 1, max_threads)) {
    if (size_ > 1 && within_cores) size_ = std::min(size_, cpu::CoresOf(*this));
  }
  int size() const override { return size_; }
  void Schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

 private:
  xla::ffi::ThreadPool& pool_;
  int size_;
};

struct CpuBackend {
  static constexpr std::initializer_list<xla::ffi::Traits> kTraits = {};
  template <class Problem>
  static constexpr bool kSolves = true;

  template <class Binding>
  static auto Bind(Binding&& binding) {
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
  using namespace nanobind::literals;
  module.attr("jaxlib_version") = BFC_JAXLIB_VERSION;
  module.attr("has_amx") = cpu::HasAmx();
  kernels = cpu::KernelsOf("portable");  // until `configure` is called
  ffi::DefineHandlers<CpuBackend>(module);
  module.def("targets", [] {
    nanobind::list rows;
    for (const cpu::Target& target : cpu::Targets()) {
      rows.append(nanobind::make_tuple(target.name, target.extends, target.kernels != nullptr));
    }
    return rows;
  });
  module.def(
      "configure",
      [](std::string_view target, int64_t threads, bool cap_at_cores, bool huge_results,
         bool huge_weights) {
        const cpu::Kernels* const chosen = cpu::KernelsOf(target);
        if (!chosen) throw nanobind::value_error("this CPU cannot run that target");
        kernels = chosen;
        cpu::UseHugePages(huge_results, huge_weights);
        within_cores = cap_at_cores;
        max_threads = std::max<int64_t>(threads, 1);
      },
      "target"_a, "threads"_a, "cap_at_cores"_a, "huge_results"_a, "huge_weights"_a);
}
