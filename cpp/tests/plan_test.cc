// Shows, from the plan of work alone, that a model's layers give 64 threads an even share at one
// row. It needs no more cores than one. thread_test.cc checks how those threads are started.

#include "cpu/plan.h"

#include <algorithm>
#include <cstdio>
#include <vector>

#include "cpu/targets.h"
#include "cpu/threads.h"
#include "tests/attention_plans.h"
#include "tests/convolution_plans.h"
#include "tests/plan_cached.h"

namespace bfc::cpu {
namespace {

constexpr int kThreads = 64;

struct Layer {
  int64_t inputs, outputs;
};
// Each layer of Llama 3.2 1B, Llama 3 8B and 70B and Qwen2 7B, with the largest embedding last.
constexpr Layer kLayers[] = {
    {2048, 2048},  {2048, 512},   {2048, 8192},  {8192, 2048},  {2048, 128256}, {4096, 4096},
    {4096, 1024},  {4096, 14336}, {14336, 4096}, {8192, 8192},  {8192, 1024},   {8192, 28672},
    {28672, 8192}, {3584, 3584},  {3584, 512},   {3584, 18944}, {18944, 3584},  {8192, 128256}};

// The weights that each thread multiplies, if all are equally fast and claim as ParallelFor does.
std::vector<int64_t> Shares(const Product& p, const Plan& plan) {
  std::vector<int64_t> shares(plan.threads);
  for (int64_t task = 0; task < plan.tasks;) {
    int64_t& first_idle = *std::min_element(shares.begin(), shares.end());
    const int64_t end = task + TasksToClaim(plan.tasks - task, plan.threads, plan.is_brief);
    for (; task < end; ++task) {
      const int64_t column = task % plan.column_tasks * plan.task_columns;
      const int64_t k = task / plan.column_tasks * plan.split.slice_depth;
      first_idle += std::min(plan.task_columns, p.columns - column) *
                    std::min(plan.split.slice_depth, p.depth - k);
    }
  }
  return shares;
}

int failures = 0, checks = 0, narrow_layers = 0;
double worst = 0;

template <class Problem>
void Check(const char* target, const char* format, const Problem& p,
           ProductKernel (*choose)(const Problem&, int64_t), double weight_bytes) {
  const Plan plan = PlanFor(p, choose(p, 1), weight_bytes, kThreads);
  const std::vector<int64_t> shares = Shares(p, plan);
  int64_t total = 0;
  for (const int64_t share : shares) total += share;
  // A layer of a few megabytes is worth fewer threads, and is judged against that many.
  const int worth = ThreadsFor(p, weight_bytes, kThreads);
  const double busiest = *std::max_element(shares.begin(), shares.end()) * 1.0 * worth / total;
  const bool large = total * weight_bytes >= 8 << 20;
  // What one thread does for the others is to add up the slices of a task, so those must not grow.
  const bool same_slices =
      plan.split.slices == PlanFor(p, choose(p, 1), weight_bytes, 1).split.slices;
  // A narrow layer can run out of tasks, because the quantized kernels' tiles and the [K, N] ones'
  // cannot be cut. Each thread must then have one task, of no more than 64 columns.
  const bool narrow = busiest > 1.34 && plan.tasks < worth;
  const bool even =
      narrow ? plan.threads == plan.tasks && plan.task_columns <= 64 : busiest <= 1.34;
  ++checks, narrow_layers += narrow;
  if (!narrow) worst = std::max(worst, busiest);
  if (total == p.depth * p.columns && even && (!large || worth == kThreads) &&
      plan.threads <= kThreads && same_slices && plan.split.slices <= 8) {
    return;
  }
  ++failures;
  std::printf("FAILED: %s, %s, %ld x %ld: %ld tasks on %d threads, the busiest with %.2f shares\n",
              target, format, long(p.depth), long(p.columns), long(plan.tasks), plan.threads,
              busiest);
}

template <class Problem>
Problem OneRow(Layer layer, Type weights, bool transpose_w) {
  Problem p;
  p.rows = 1, p.depth = layer.inputs, p.columns = layer.outputs;
  p.w.type = weights, p.transpose_w = transpose_w;
  return p;
}

void CheckLayer(const Kernels& kernels, Layer layer) {
  for (const bool nk : {false, true}) {
    const auto dense = [&](Type type) { return OneRow<DenseProduct>(layer, type, nk); };
    Check(kernels.name, nk ? "f32 [N, K]" : "f32 [K, N]", dense(Type::kF32), kernels.dense, 4);
    Check(kernels.name, nk ? "bf16 [N, K]" : "bf16 [K, N]", dense(Type::kBF16), kernels.dense, 2);
    Check(kernels.name, nk ? "int8 [N, K]" : "int8 [K, N]",
          OneRow<ZeroPointProduct>(layer, Type::kI8, nk), kernels.int8, 1);
  }
  for (const int bits : {4, 8}) {
    for (const bool rounds : {false, true}) {
      auto p = OneRow<QuantizedProduct>(layer, Type::kI32, true);
      p.bits = bits, p.packing = bits == 4 ? kNibblePacking : kBytePacking, p.quantize_x = rounds;
      const char* const format = bits == 4 ? (rounds ? "q4a" : "q4") : (rounds ? "q8a" : "q8");
      Check(kernels.name, format, p, kernels.quantized, bits / 8.0);
    }
  }
}

}  // namespace
}  // namespace bfc::cpu

int main() {
  using namespace bfc::cpu;
  for (const Target& target : Targets()) {
    if (!target.kernels) continue;
    for (const Layer layer : kLayers) CheckLayer(*target.kernels, layer);
    failures += CheckConvolutionPlans(*target.kernels, kThreads);
  }
  failures += attention_plans::Check(kThreads);
  failures += CheckCachedPlans(kThreads);
  std::printf(
      "%d plans, %d failed. %d had too few tasks for their threads. In the rest, the busiest "
      "thread "
      "had at most %.2f times an even share.\n",
      checks, failures, narrow_layers, worst);
  return failures > 0 || checks == 0;
}
