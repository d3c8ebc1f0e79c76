// Runs the tasks of a product's plan on threads, for every weight format.

#include <atomic>
#include <bitset>
#include <cstring>
#include <new>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/run.h"
#include "cpu/shared_matrices.h"

namespace bfc::cpu {

class ProductJob {
 public:
  // Jobs that one thread has open at the same time must differ in `place`.
  ProductJob(const Product& p, const ProductKernel& kernel, const Plan& plan, int place = 0)
      : p_(p), kernel_(kernel), plan_(plan), split_(plan_.split) {
    if (split_.slices > 1) ReserveSlices(place);
  }

  static constexpr int kPlaces = 5;

  const Plan& plan() const { return plan_; }

  void Run(int64_t task, int64_t end) const {
    while (task < end) {
      const int64_t first = task % plan_.column_tasks;
      const int64_t count =
          Min(Min(end - task, plan_.column_tasks - first), plan_.max_columns / plan_.task_columns);
      RunColumns(task / plan_.column_tasks, first, count);
      task += count;
    }
  }

 private:
  // What a thread last prepared. Its next block usually needs the same part of x.
  struct Prepared {
    uint64_t job = 0;
    int64_t x_group = 0, row = 0, k = 0;
  };

  // The padding keeps rows of sums in different cache sets.
  static int64_t Stride(int64_t columns) { return columns + 80; }
  int64_t Room(int64_t rows) const { return rows + kernel_.extra_rows; }
  int64_t SumsBytes() const {
    return RoundUp(Room(split_.rows) * Stride(plan_.max_columns) * kernel_.word_bytes, 64);
  }

  void ReserveSlices(int place) {
    thread_local Scratch scratch[kPlaces];
    const int64_t counters = plan_.tasks / split_.slices, bytes = plan_.tasks * SumsBytes();
    slices_ = scratch[place].Reserve(bytes + counters * sizeof(*finished_));
    finished_ = reinterpret_cast<std::atomic<int32_t>*>(slices_ + bytes);
    for (int64_t i = 0; i < counters; ++i) new (finished_ + i) std::atomic<int32_t>(0);
  }

  char* SliceSums(int64_t part, int64_t task) const {
    return slices_ + (part * plan_.column_tasks + task) * SumsBytes();
  }

  // `part` numbers one slice of one block of rows of one group. Of its tasks, this runs `count`.
  void RunColumns(int64_t part, int64_t first, int64_t count) const {
    const int64_t slice = part % split_.slices, row_block = part / split_.slices;
    Block block;
    block.group = row_block / plan_.row_blocks;
    block.matrix = MatrixOf(p_, block.group);
    block.row = row_block % plan_.row_blocks * split_.rows;
    block.rows = Min(split_.rows, p_.rows - block.row);
    block.column = first * plan_.task_columns;
    block.columns = Min(count * plan_.task_columns, p_.columns - block.column);

    thread_local Scratch scratch;
    thread_local Prepared prepared;
    const int64_t x_words = split_.depth + split_.depth / kPreparedShare + kPreparedPadding;
    const int64_t x_bytes =
        RoundUp(RoundUp(Room(split_.rows), kPreparedRowStep) * x_words * kernel_.word_bytes, 64);
    char* x = scratch.Reserve(x_bytes + (slices_ ? 0 : SumsBytes()));
    const Sums sums = {slices_ ? SliceSums(part, first) : x + x_bytes,
                       Stride(count * plan_.task_columns)};
    const bool finishes = kernel_.finishes_whole && p_.depth > 0 && p_.depth <= split_.depth;
    if (!finishes) std::memset(sums.data, 0, Room(block.rows) * sums.stride * kernel_.word_bytes);

    const int64_t k_end = Min((slice + 1) * split_.slice_depth, p_.depth);
    for (block.k = slice * split_.slice_depth; block.k < k_end; block.k += split_.depth) {
      block.depth = Min(split_.depth, k_end - block.k);
      const int64_t x_group = block.group % p_.x_groups;
      if (prepared.job != id_ || prepared.x_group != x_group || prepared.row != block.row ||
          prepared.k != block.k) {
        kernel_.prepare(p_, block, x);
        prepared = {id_, x_group, block.row, block.k};
      }
      kernel_.accumulate(p_, block, x, sums);
    }
    if (finishes) return;
    if (!slices_) return kernel_.finish(p_, block, sums);

    // Whichever thread ends a task's last slice adds them all up, in a fixed order.
    if (++finished_[row_block * plan_.column_tasks + first] < split_.slices) return;
    char* total = SliceSums(row_block * split_.slices, first);
    for (int64_t other = 1; other < split_.slices; ++other) {
      kernel_.add(SliceSums(row_block * split_.slices + other, first), total,
                  Room(block.rows) * sums.stride);
    }
    kernel_.finish(p_, block, {total, sums.stride});
  }

  static inline std::atomic<uint64_t> jobs_{0};

  const Product& p_;
  const ProductKernel kernel_;
  const Plan plan_;
  const Split& split_;
  const uint64_t id_ = ++jobs_;
  char* slices_ = nullptr;
  std::atomic<int32_t>* finished_ = nullptr;
};

namespace {

// With few rows, reading the weights takes much of the time. `stack` holds `bytes` for each matrix.
void NoteStack(const Product& p, const void* stack, int64_t bytes) {
  if (p.rows > kMaxBlockRows) return;
  if (!p.index) return NoteWeights(stack, p.stack * bytes);
  std::bitset<1024> noted;  // A call is one read, however many groups pick a matrix.
  for (int64_t group = 0; group < p.groups; ++group) {
    const int64_t matrix = MatrixOf(p, group);
    if (noted[matrix % noted.size()]) continue;
    noted[matrix % noted.size()] = true;
    NoteWeights(static_cast<const char*>(stack) + matrix * bytes, bytes);
  }
}

void NoteWeightsOf(const Product& p) {
  NoteStack(p, p.w.data, p.depth * p.columns * ElementBytes(p.w.type));
}

void NoteWeightsOf(const ScaledProduct& p) {
  NoteStack(p, p.w.data, p.depth * p.columns * p.bits / 8);
}

void NoteWeightsOf(const QuantizedProduct& p) {
  NoteStack(p, p.w.data, p.panels * p.words * kPanel * sizeof(uint32_t));
  if (p.scale.values.type != ScaleType::kF32) return;  // Narrow scales are few pages.
  NoteStack(p, p.scale.values.data, p.panels * p.scale_groups * kPanel * sizeof(float));
}

Sharing SharingOf(bool is_brief) { return is_brief ? Sharing::kBrief : Sharing::kLong; }

bool IsEmpty(const Product& p) { return p.groups == 0 || p.rows == 0 || p.columns == 0; }

template <class Problem>
void ReadyMemory(const Problem& p) {
  PrepareOutput(p.out.data, p.groups * p.rows * p.columns * ElementBytes(p.out.type));
  NoteWeightsOf(p);
}

template <class Problem>
void RunBlocks(const Problem& p, ProductKernel (*choose)(const Problem&, int64_t),
               double weight_bytes, Pool& pool) {
  if (IsEmpty(p)) return;
  ReadyMemory(p);
  const ProductKernel kernel = choose(p, BlockRows(p));
  const Plan plan = PlanFor(p, kernel, weight_bytes, pool.size());
  const ProductJob job(p, kernel, plan);
  ParallelFor(
      pool, plan.threads, plan.tasks, [&job](int64_t begin, int64_t end) { job.Run(begin, end); },
      SharingOf(plan.is_brief));
}

// The same, but a matrix that several groups pick is read once for all of them.
template <class Problem, class Chosen>
void RunSharing(const Problem& p, ProductKernel (*choose)(const Chosen&, int64_t),
                double weight_bytes, Pool& pool) {
  const auto run_part = [&](const Product& part, Pool& threads) {
    Chosen whole{p};
    static_cast<Product&>(whole) = part;
    RunBlocks(whole, choose, weight_bytes, threads);
  };
  if (IsEmpty(p) || !p.index || p.groups < 2 || !RunByMatrix(p, weight_bytes, pool, run_part)) {
    run_part(p, pool);
  }
}

// Many rows times one tiny matrix are many tiny products that share it.
bool IsNarrow(const Product& p) {
  return p.groups == 1 && !p.index && Max(p.depth, p.columns) <= 8;
}

bool IsTiny(const DenseProduct& p) {
  const bool plain = !p.index && (p.x_groups == 1 || p.x_groups == p.groups);
  if (!plain || p.groups < 2 || p.depth == 0) return false;
  if (Max(p.rows, p.columns) > kTinyElements || p.depth > kMaxTinyDepth) return false;
  return Max(p.rows, p.columns) * p.depth <= kTinyElements && p.rows * p.columns <= kTinyElements &&
         p.rows * p.depth * p.columns <= 4 * kTinyElements;
}

}  // namespace

void Run(const DenseProduct& problem, const Kernels& kernels, Pool& pool) {
  DenseProduct p = problem;
  if (IsNarrow(p)) {
    p.groups = p.x_groups = p.rows;
    p.rows = 1;
  }
  const int weight_bytes = ElementBytes(p.w.type);
  if (!IsTiny(p)) return RunSharing(problem, kernels.dense, weight_bytes, pool);
  if (IsEmpty(p)) return;
  ReadyMemory(p);
  const int threads = ThreadsFor(p, weight_bytes, pool.size());
  const int64_t step = CeilDiv(8 * kTinyElements, p.depth * p.columns);
  ParallelFor(pool, threads, CeilDiv(p.groups, step), [&](int64_t begin, int64_t end) {
    kernels.tiny(p, begin * step, Min(end * step, p.groups));
  });
}

void Run(const ScaledProduct& p, const Kernels& kernels, Pool& pool) {
  RunBlocks(p, kernels.scaled, p.bits / 8.0, pool);
}

void Run(const Int8Product& p, const Kernels& kernels, Pool& pool) {
  RunSharing(p, kernels.int8, 1, pool);
}

void Run(const ZeroPointProduct& p, const Kernels& kernels, Pool& pool) {
  RunBlocks(p, kernels.int8, 1, pool);
}

void Run(const QuantizedProduct& p, const Kernels& kernels, Pool& pool) {
  RunSharing(p, kernels.quantized, p.bits / 8.0, pool);
}

ProductBatch::ProductBatch(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}
ProductBatch::~ProductBatch() = default;

void ProductBatch::Add(const DenseProduct& p) { Defer(p, kernels_.dense, ElementBytes(p.w.type)); }
void ProductBatch::Add(const QuantizedProduct& p) { Defer(p, kernels_.quantized, p.bits / 8.0); }

template <class Problem>
void ProductBatch::Defer(const Problem& p, ProductKernel (*choose)(const Problem&, int64_t),
                         double weight_bytes) {
  if (p.groups != 1 || IsEmpty(p) || IsNarrow(p)) return Run(p, kernels_, pool_);
  if (jobs_.size() + 1 == ProductJob::kPlaces) Finish();
  ReadyMemory(p);
  const ProductKernel kernel = choose(p, BlockRows(p));
  const Plan plan = PlanFor(p, kernel, weight_bytes, pool_.size());
  jobs_.push_back(std::make_unique<ProductJob>(p, kernel, plan, jobs_.size() + 1));
}

void ProductBatch::Finish() {
  if (jobs_.empty()) return;
  int64_t tasks = 0, threads = 0;
  bool is_brief = true;
  for (const auto& job : jobs_) {
    tasks += job->plan().tasks, threads += job->plan().threads, is_brief &= job->plan().is_brief;
  }
  const auto run = [this](int64_t begin, int64_t end) {
    for (const auto& job : jobs_) {
      const int64_t count = job->plan().tasks;
      job->Run(Max(begin, 0), Min(end, count));
      begin -= count, end -= count;
    }
  };
  ParallelFor(pool_, Min(threads, pool_.size()), tasks, run, SharingOf(is_brief));
  jobs_.clear();
}

}  // namespace bfc::cpu
