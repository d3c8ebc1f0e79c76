// Runs attention and its gradient, as attention_plan.h cuts them up.

#include <algorithm>
#include <vector>

#include "cpu/arithmetic.h"
#include "cpu/attention_plan.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// A gradient has five products where attention has two.
constexpr double kGradientWork = 2.5;

void* ScratchOf(int64_t bytes) {
  thread_local Scratch scratch;
  return scratch.Reserve(bytes);
}

void PrepareResult(const Spread& result, int64_t elements) {
  if (result.data) PrepareOutput(result.data, elements * sizeof(float));
}

class AttentionJob {
 public:
  AttentionJob(const Attention& p, const AttentionKernels& kernels, Pool& pool)
      : p_(p),
        kernels_(kernels),
        pool_(pool),
        hiding_(HidingOf(p)),
        plan_(PlanFor(p, hiding_, pool.size())),
        scratch_bytes_(kernels.scratch_bytes(p, plan_.block_rows, false)) {}

  // With many rows, each task finds its own visible keys.
  void RunBlocks() const {
    const int threads = ThreadsFor(p_, p_.keys, pool_.size());
    ParallelFor(pool_, threads, plan_.blocks, [&](int64_t begin, int64_t end) {
      void* const scratch = ScratchOf(scratch_bytes_);
      for (int64_t number = begin; number < end; ++number) {
        AttentionBlock block = BlockOf(p_, plan_, number);
        block.keys = kernels_.visible(p_, hiding_, block, scratch);
        block.next_row = BlockOf(p_, plan_, Min(number + 1, plan_.blocks - 1)).row;
        kernels_.attend(p_, hiding_, block, nullptr, scratch);
      }
    });
  }

  // With few, the tasks and the threads follow from what a cache holds, and not from its capacity.
  void RunPieces() {
    const int64_t tasks = FindPieces();
    const int64_t stride = RoundUp(plan_.block_rows * (p_.value_width + kPartialTotals), 16);
    thread_local Scratch memory;
    float* const partial = reinterpret_cast<float*>(memory.Reserve(partials_ * stride * 4));

    const int threads = ThreadsFor(p_, visible_keys_ / plan_.blocks, pool_.size());
    ParallelFor(pool_, threads, tasks, [&](int64_t begin, int64_t end) {
      void* const scratch = ScratchOf(scratch_bytes_);
      const auto is_after = [](int64_t task, const Pieces& c) { return task < c.first_task; };
      auto cut = std::upper_bound(cuts_.begin(), cuts_.end(), begin, is_after) - 1;
      for (int64_t task = begin; task < end; ++task) {
        if (task == cut->first_task + cut->count) ++cut;
        const int64_t piece = task - cut->first_task;
        AttentionBlock block = cut->block;
        block.keys.begin += piece * cut->keys;
        block.next_key = block.keys.end = Min(block.keys.begin + cut->keys, block.keys.end);
        if (piece + 1 == cut->count) {
          const AttentionBlock& next = (cut + 1 == cuts_.end() ? cut : cut + 1)->block;
          block.next_row = next.row, block.next_key = next.keys.begin;
        }
        float* const to =
            cut->count > 1 ? partial + (cut->first_partial + piece) * stride : nullptr;
        kernels_.attend(p_, hiding_, block, to, scratch);
      }
    });
    if (partials_ == 0) return;

    const int merging = ThreadsFor(pool_.size(), 4.0 * partials_ * stride);
    ParallelFor(pool_, merging, plan_.blocks, [&](int64_t begin, int64_t end) {
      void* const scratch = ScratchOf(scratch_bytes_);
      for (int64_t number = begin; number < end; ++number) {
        const Pieces& cut = cuts_[number];
        float* const first = partial + cut.first_partial * stride;
        if (cut.count > 1 &&
            !kernels_.merge(p_, hiding_, cut.block, first, cut.count, stride, scratch)) {
          kernels_.attend(p_, hiding_, cut.block, nullptr, scratch);
        }
      }
    });
  }

 private:
  struct Pieces {
    AttentionBlock block;  // with its visible keys
    int64_t keys, count;
    int64_t first_task, first_partial;
  };

  int64_t FindPieces() {
    void* const scratch = ScratchOf(scratch_bytes_);
    cuts_.reserve(plan_.blocks);
    int64_t tasks = 0;
    for (int64_t number = 0; number < plan_.blocks; ++number) {
      AttentionBlock block = BlockOf(p_, plan_, number);
      block.keys = number % plan_.blocks_with_a_mask
                       ? cuts_.back().block.keys
                       : kernels_.visible(p_, hiding_, block, scratch);
      const int64_t visible = block.keys.end - block.keys.begin;
      const int64_t keys = PieceKeys(plan_, block.keys), count = Max(CeilDiv(visible, keys), 1);
      cuts_.push_back({block, keys, count, tasks, partials_});
      tasks += count, partials_ += count > 1 ? count : 0, visible_keys_ += visible;
    }
    return tasks;
  }

  const Attention& p_;
  const AttentionKernels& kernels_;
  Pool& pool_;
  const Hiding hiding_;
  const AttentionPlan plan_;
  const int64_t scratch_bytes_;
  std::vector<Pieces> cuts_;  // for each block
  int64_t partials_ = 0;
  double visible_keys_ = 0;
};

}  // namespace

void Run(const Attention& p, const Kernels& kernels, Pool& pool) {
  PrepareResult(p.out, p.groups * p.rows * p.value_width);
  AttentionJob job(p, *kernels.attention, pool);
  p.rows > kTileRows ? job.RunBlocks() : job.RunPieces();
}

void Run(const AttentionGradient& p, const Kernels& kernels, Pool& pool) {
  PrepareResult(p.d_q, p.groups * p.rows * p.width);
  PrepareResult(p.d_k, p.groups * p.keys * p.width);
  PrepareResult(p.d_v, p.groups * p.keys * p.value_width);
  const Hiding hiding = HidingOf(p);
  const AttentionGradientPlan plan = PlanFor(p);
  const int64_t scratch_bytes = kernels.attention->scratch_bytes(p, plan.block_rows, true);
  const auto run = [&](int64_t group, int64_t round, int64_t part) {
    const int64_t key = Min((part + round) % plan.parts * plan.part_keys, p.keys);
    const int64_t first = Min(part * plan.part_rows, p.rows);
    const int64_t end = Min(first + plan.part_rows, p.rows);
    const Keys keys = {key, Min(key + plan.part_keys, p.keys)};
    // A part with no rows still has to start the gradients of its keys.
    for (int64_t row = first; row < end || row == first; row += plan.block_rows) {
      const int64_t at = group * p.rows + Min(row, p.rows - 1);
      const AttentionBlock block = {at, Min(plan.block_rows, end - row), keys, at, keys.begin};
      kernels.attention->gradient(p, hiding, block, round == 0, round == 0 && row == first,
                                  ScratchOf(scratch_bytes));
    }
  };

  const int threads = ThreadsFor(p, kGradientWork * p.keys, pool.size());
  // If whole groups share out evenly, a thread takes one through all its rounds and waits for none.
  if (p.groups % threads == 0 || p.groups >= 8 * threads) {
    return ParallelFor(pool, threads, p.groups, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin * plan.parts; task < end * plan.parts; ++task) {
        for (int64_t part = 0; part < plan.parts; ++part) {
          run(task / plan.parts, task % plan.parts, part);
        }
      }
    });
  }
  for (int64_t round = 0; round < plan.parts; ++round) {
    ParallelFor(pool, threads, p.groups * plan.parts, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        run(task / plan.parts, round, task % plan.parts);
      }
    });
  }
}

}  // namespace bfc::cpu
