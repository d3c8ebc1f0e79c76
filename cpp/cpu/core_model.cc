// Chooses the figures that kernels read as they run, for the CPU that they run on.

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "cpu/tuning.h"

namespace bfc::cpu {
namespace {

// It serves every core that has no figures of its own, Intel's later ones among them.
constexpr Core kSkylake = {.name = "Skylake", .l2_lead = 0};
// One row of quantized weights is up to 40% faster than with prefetches into L1.
[[maybe_unused]] constexpr Core kZen4 = {.name = "Zen 4", .l2_lead = 2048};

Core Detect() {
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(0, &eax, &ebx, &ecx, &edx);
  // Only the kernels for AVX-512 read these figures, and AMD's first core with that is Zen 4.
  if (ebx == signature_AMD_ebx) return kZen4;
#endif
  return kSkylake;
}

}  // namespace

const Core kCore = Detect();

}  // namespace bfc::cpu
