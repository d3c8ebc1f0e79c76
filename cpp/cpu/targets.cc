#include "cpu/targets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// Only the targets of one architecture are compiled in. This picks `built` for those.
#define BFC_IF_any(built, absent) built
#if defined(__x86_64__)
#define BFC_IF_x86_64(built, absent) built
#else
#define BFC_IF_x86_64(built, absent) absent
#endif
#if defined(__aarch64__)
#define BFC_IF_aarch64(built, absent) built
#else
#define BFC_IF_aarch64(built, absent) absent
#endif

namespace bfc::cpu {

#define BFC_TARGET(name, ...)    \
  namespace name {               \
  extern const Kernels kKernels; \
  }
#include "cpu/targets.def"
#undef BFC_TARGET

namespace {

#if defined(__x86_64__)

// For tests, a build can emulate instructions that the CPU lacks.
#if defined(BFC_EMULATE_AVX512)
constexpr bool kEmulatesAvx512 = true;
#else
constexpr bool kEmulatesAvx512 = false;
#endif
#if defined(BFC_EMULATE_VNNI)
constexpr bool kEmulatesVnni = true;
#else
constexpr bool kEmulatesVnni = false;
#endif

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// The builtin also checks that the system saves the wider registers. Older compilers' builtins do
// not know every feature, and those are read from CPUID.
struct Features {
  bool avx2 = __builtin_cpu_supports("avx2");
  bool fma = __builtin_cpu_supports("fma");
  bool f16c = Cpuid(1, 0).ecx & bit_F16C;
  bool avx512f = kEmulatesAvx512 || __builtin_cpu_supports("avx512f");
  bool avx512bw = kEmulatesAvx512 || __builtin_cpu_supports("avx512bw");
  bool avx512dq = kEmulatesAvx512 || __builtin_cpu_supports("avx512dq");
  bool avx512vl = kEmulatesAvx512 || __builtin_cpu_supports("avx512vl");
  bool avx512vnni = kEmulatesVnni || __builtin_cpu_supports("avx512vnni");
};

#elif defined(__aarch64__) && defined(__linux__)

struct Features {
  bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
};

#elif defined(__aarch64__) && defined(__APPLE__)

struct Features {
  bool dotprod = true;  // Every Arm Mac has it.
};

#else

struct Features {
  bool dotprod = false;
};

#endif

const Kernels* Find(const std::vector<Target>& targets, std::string_view name) {
  for (const Target& target : targets) {
    if (target.name == name) return target.kernels;
  }
  return nullptr;
}

// It derives from Features so that the table's last column can name them as they stand.
struct Detector : Features {
  std::vector<Target> Detect() const {
    std::vector<Target> targets;
    const auto add = [&targets](Target target) {
      if (target.extends != target.name && !Find(targets, target.extends)) target.kernels = nullptr;
      targets.push_back(target);
    };
#define BFC_TARGET(name, architecture, extends, floats, header, tuning, features) \
  add({#name, #extends, #floats,                                                  \
       BFC_IF_##architecture((features) ? &cpu::name::kKernels : nullptr, nullptr)});
#include "cpu/targets.def"
#undef BFC_TARGET
    return targets;
  }
};

}  // namespace

const std::vector<Target>& Targets() {
  static const std::vector<Target> targets = Detector().Detect();
  return targets;
}

const Kernels* KernelsOf(std::string_view name) { return Find(Targets(), name); }

}  // namespace bfc::cpu
