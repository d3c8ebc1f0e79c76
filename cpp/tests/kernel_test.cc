// Runs the sweep on the CPU kernels: each instruction set that this CPU has, on 1 to 7 threads.

#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <string>

#include "cpu/run.h"
#include "cpu/targets.h"
#include "tests/sweep.h"
#include "tests/thread_pool.h"

namespace {

constexpr int kThreads[] = {1, 2, 3, 7};
constexpr const char* kUsage = R"(usage: kernel_test [options]
  --only SET       run one instruction set
  --expect A,B     fail unless this CPU supports exactly these sets
  --one-in N       run a sample of the cases
  --seed N         pick another sample
  --verbose        print each case before it runs
)";

}  // namespace

int main(int argc, char** argv) {
  using namespace bfc;
  tests::Options options;
  std::string only, expected, supported;
  for (int i = 1; i < argc; ++i) {
    const std::string option = argv[i];
    const bool has_value = i + 1 < argc;
    if (option == "--verbose") {
      options.verbose = true;
    } else if (option == "--only" && has_value) {
      only = argv[++i];
    } else if (option == "--seed" && has_value) {
      options.seed = std::strtoul(argv[++i], nullptr, 10);
    } else if (option == "--expect" && has_value) {
      expected = argv[++i];
    } else if (option == "--one-in" && has_value && std::atoi(argv[i + 1]) > 0) {
      options.one_in = std::atoi(argv[++i]);
    } else {
      std::fputs(kUsage, stderr);
      return 2;
    }
  }

  tests::ThreadPool pool(6);
  std::vector<tests::Backend> backends;
  for (const cpu::Target& target : cpu::Targets()) {
    const cpu::Kernels* const kernels = target.kernels;
    if (!kernels) continue;
    (supported += supported.empty() ? "" : ",") += kernels->name;
    if (!only.empty() && only != kernels->name) continue;
    const auto run = [&pool, kernels, own = target.own](const tests::Problem& problem,
                                                        int variant) {
      // Kernels that sets share are tested with the set that they belong to.
      const auto is_own = [own](const auto& p) {
        using Kind = std::decay_t<decltype(p)>;
        if (own == "dense") return std::is_same_v<DenseProduct, Kind>;
        return own == "all" || std::is_base_of_v<Int8Product, Kind> ||
               std::is_base_of_v<QuantizedProduct, Kind> ||
               std::is_same_v<QuantizedConvolution, Kind>;
      };
      if (!std::visit(is_own, problem)) return false;
      pool.set_size(kThreads[variant]);
      if (const Attention* first = std::get_if<AttentionGradient>(&problem)) {
        cpu::Run(*first, *kernels, pool);
      }
      std::visit([&](const auto& p) { cpu::Run(p, *kernels, pool); }, problem);
      return true;
    };
    backends.push_back({kernels->name, run, std::size(kThreads)});
  }
  if (backends.empty() || (!expected.empty() && supported != expected)) {
    std::fprintf(stderr, "FAILED: wanted %s, but this CPU supports %s\n",
                 (backends.empty() ? only : expected).c_str(), supported.c_str());
    return 1;
  }
  return tests::Sweep(backends, options) ? 0 : 1;
}
