// The single-threaded pieces that each instruction set provides. The files beside this one cut a
// problem into blocks and share them among threads; those in kernels/ compute one block.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

#include <cstdint>

#include "cpu/blocks.h"
#include "problems.h"
#include "row_program.h"
#include "strided_product.h"

namespace bfc::cpu {

// These are in window_kernels.h.
struct WindowKernels;
struct QuantizedWindowKernels;
struct WinogradKernels;
struct AttentionKernels;  // in attention_table.h

struct Kernels {
  const char* name;
  // `rows` is the most that a block will have.
  ProductKernel (*dense)(const DenseProduct&, int64_t rows);
  ProductKernel (*scaled)(const ScaledProduct&, int64_t rows);
  ProductKernel (*int8)(const ZeroPointProduct&, int64_t rows);
  ProductKernel (*quantized)(const QuantizedProduct&, int64_t rows);
  // Whole groups from `begin` to `end`. Either side has one matrix, or one for each group.
  void (*tiny)(const DenseProduct&, int64_t begin, int64_t end);
  // All heads and rows of the groups from `block.group` on, for a range of the axis of w that is
  // ahead of the heads. Writes that part of `sums`, which is [heads, rows, columns].
  void (*interleaved)(const InterleavedProduct&, const Block&, float* sums);
  // The elements from `begin` to `end`.
  void (*channelwise)(const Channelwise&, int64_t begin, int64_t end);
  // Writes the sum for each channel that the patch touches into `sums`, indexed by channel.
  void (*channel_sum)(const ChannelSum&, const Patch&, void* sums);
  void (*strided)(const StridedProduct&, const StridedBlock&, float* scratch);
  void (*rows)(const RowProgram&, const ProgramTile&, void* scratch);
  const WindowKernels* windows;
  const QuantizedWindowKernels* quantized_windows;
  const WinogradKernels* winograd;
  const AttentionKernels* attention;
};

}  // namespace bfc::cpu
