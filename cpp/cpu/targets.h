// The lines of targets.def, and which of them this CPU can run.

#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernel_table.h"

namespace bfc::cpu {

struct Target {
  std::string_view name, extends, own;  // as targets.def explains them
  const Kernels* kernels;               // null unless this CPU can run them
};

// Those of every architecture, in the table's order.
const std::vector<Target>& Targets();

// Null if there is no such target, or this CPU cannot run it.
const Kernels* KernelsOf(std::string_view name);

// Whether the CPU has Intel's matrix units. No kernel uses them, but XLA does.
bool HasAmx();

}  // namespace bfc::cpu
