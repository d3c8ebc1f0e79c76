#include "cpu/targets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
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

// For tests, a build can emulate features that the CPU lacks. BFC_EMULATED lists them.
constexpr bool Emulates(std::string_view feature) {
  return std::string_view(BFC_EMULATED).find(feature) != std::string_view::npos;
}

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
  bool avxvnni = Emulates("avxvnni") || Cpuid(7, 1).eax & 1 << 4;
  bool avx512f = Emulates("avx512f") || __builtin_cpu_supports("avx512f");
  bool avx512bw = Emulates("avx512bw") || __builtin_cpu_supports("avx512bw");
  bool avx512dq = Emulates("avx512dq") || __builtin_cpu_supports("avx512dq");
  bool avx512vl = Emulates("avx512vl") || __builtin_cpu_supports("avx512vl");
  bool avx512vnni = Emulates("avx512vnni") || __builtin_cpu_supports("avx512vnni");
  // Intel's vdpbf16ps is reported to be slower than the float32 instructions that it replaces.
  bool avx512bf16 =
      Emulates("avx512bf16") || (Cpuid(7, 1).eax & 1 << 5 && Cpuid(0, 0).ebx == signature_AMD_ebx);
};

#elif defined(__aarch64__) && defined(__linux__)

struct Features {
  bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  bool i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which older headers lack
};

#elif defined(__aarch64__) && defined(__APPLE__)

bool SystemReports(const char* feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

struct Features {
  bool dotprod = true;  // Every Arm Mac has it.
  bool i8mm = SystemReports("hw.optional.arm.FEAT_I8MM");
};

#else

struct Features {
  bool dotprod = false, i8mm = false;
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
#define BFC_TARGET(name, architecture, extends, own, header, tuning, features) \
  add({#name, #extends, #own,                                                  \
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

bool HasAmx() {
#if defined(__x86_64__)
  return Cpuid(7, 0).edx & 1 << 24;  // AMX-TILE
#else
  return false;
#endif
}

}  // namespace bfc::cpu
