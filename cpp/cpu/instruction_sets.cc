// Finds out which of the built-in instruction sets this CPU can run.

#include "cpu/run.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace bfc::cpu {

#define BFC_DECLARE(isa)         \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
BFC_DECLARE(portable)
BFC_DECLARE(avx2)
BFC_DECLARE(avx512bw)
BFC_DECLARE(avx512)
BFC_DECLARE(neon)
BFC_DECLARE(neon_dot)

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> sets = {&portable::kKernels};
#if defined(__x86_64__)
  // These also check that the system saves the wider registers. Every CPU with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2::kKernels);
#if !defined(BFC_EMULATE_AVX512)
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
#endif
  sets.push_back(&avx512bw::kKernels);
#if !defined(BFC_EMULATE_VNNI)
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
#endif
  sets.push_back(&avx512::kKernels);
#elif defined(__aarch64__)
  sets.push_back(&neon::kKernels);
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon_dot::kKernels);
#elif defined(__APPLE__)
  sets.push_back(&neon_dot::kKernels);  // Every Arm Mac has them.
#endif
#endif
  return sets;
}

}  // namespace bfc::cpu
