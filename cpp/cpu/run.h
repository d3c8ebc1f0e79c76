// The CPU back end: solves a problem with one instruction set's kernels, on a pool's threads.
// Results do not depend on the number of threads. Throws std::bad_alloc, and nothing else.

#pragma once

#include "cpu/kernel_table.h"
#include "cpu/threads.h"
#include "problems.h"

namespace bfc::cpu {

void Run(const DenseProduct&, const Kernels&, Pool&);
void Run(const InterleavedProduct&, const Kernels&, Pool&);
void Run(const ScaledProduct&, const Kernels&, Pool&);
void Run(const Int8Product&, const Kernels&, Pool&);
void Run(const ZeroPointProduct&, const Kernels&, Pool&);
void Run(const QuantizedProduct&, const Kernels&, Pool&);
void Run(const Channelwise&, const Kernels&, Pool&);
void Run(const ChannelSum&, const Kernels&, Pool&);
void Run(const RowUpdate&, const Kernels&, Pool&);

}  // namespace bfc::cpu
