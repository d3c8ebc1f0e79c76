// The CPU back end: solves a problem with one instruction set's kernels, on a pool's threads.
// Results do not depend on the number of threads. Throws std::bad_alloc, and whatever
// reading a chain throws.

#pragma once

#include <memory>
#include <vector>

#include "attention.h"
#include "chain.h"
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
void Run(const Convolution&, const Kernels&, Pool&);
void Run(const QuantizedConvolution&, const Kernels&, Pool&);
void Run(const WeightGradient&, const Kernels&, Pool&);
void Run(const MaxPool&, const Kernels&, Pool&);
void Run(const MaxPoolGradient&, const Kernels&, Pool&);
void Run(const Attention&, const Kernels&, Pool&);
void Run(const AttentionGradient&, const Kernels&, Pool&);
void Run(const RowProgram&, const Kernels&, Pool&);
void Run(const StridedProduct&, const Kernels&, Pool&);
void Run(const SplitRows&, const Kernels&, Pool&);
void Run(const Chain&, const Kernels&, Pool&);

// Products of which none reads another's result. Threads wait for each other once.
void Run(const std::vector<const StridedProduct*>&, const Kernels&, Pool&);

// A strided product's tasks: for each group, `row_cuts` runs of `rows`, by `panels` of columns.
struct StridedTasks {
  int64_t groups, row_cuts, panels, rows;
};
StridedTasks PlanFor(const StridedProduct&, int available_threads);

class ProductJob;

// Products of which none reads another's result, such as attention's three projections. Threads
// take their tasks from one list, and so wait for each other once. Results are those of `Run`.
class ProductBatch {
 public:
  ProductBatch(const Kernels& kernels, Pool& pool);
  ~ProductBatch();

  // The product may run at once, or be read until `Finish` returns.
  void Add(const DenseProduct&);
  void Add(const QuantizedProduct&);
  void Finish();

 private:
  template <class Problem>
  void Defer(const Problem&, ProductKernel (*choose)(const Problem&, int64_t), double weight_bytes);

  const Kernels& kernels_;
  Pool& pool_;
  std::vector<std::unique_ptr<ProductJob>> jobs_;
};

}  // namespace bfc::cpu
