// What each source file in this folder adds to its instruction set's `Kernels`. Only table.cc
// includes this, so that a new entry recompiles no other kernel. The linker checks the signatures.

#pragma once

#include "cpu/kernel_table.h"

namespace bfc::cpu::BFC_ISA {

extern const Kernels kKernels;

}  // namespace bfc::cpu::BFC_ISA

// These three are the same namespace, unless this set shares that part with one that it extends.

namespace bfc::cpu::BFC_INTEGER_ISA {

ProductKernel ChooseInt8(const ZeroPointProduct&, int64_t rows);
ProductKernel ChooseQuantized(const QuantizedProduct&, int64_t rows);
extern const QuantizedWindowKernels kQuantizedWindowKernels;

}  // namespace bfc::cpu::BFC_INTEGER_ISA

namespace bfc::cpu::BFC_DENSE_ISA {

ProductKernel ChooseDense(const DenseProduct&, int64_t rows);

}  // namespace bfc::cpu::BFC_DENSE_ISA

namespace bfc::cpu::BFC_FLOAT_ISA {

ProductKernel ChooseScaled(const ScaledProduct&, int64_t rows);
void TinyProducts(const DenseProduct&, int64_t begin, int64_t end);
void InterleavedBlock(const InterleavedProduct&, const Block&, float* sums);
void MapChannels(const Channelwise&, int64_t begin, int64_t end);
void SumChannels(const ChannelSum&, const Patch&, void* sums);
void MultiplyStrided(const StridedProduct&, const StridedBlock&, float* scratch);
void RunRowTile(const RowProgram&, const ProgramTile&, void* scratch);
extern const WindowKernels kWindowKernels;
extern const WinogradKernels kWinogradKernels;
extern const AttentionKernels kAttention;

}  // namespace bfc::cpu::BFC_FLOAT_ISA
