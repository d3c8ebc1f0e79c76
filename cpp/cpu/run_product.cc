// Cuts a product into blocks and shares them among threads, for every weight format.

#include <atomic>
#include <bitset>
#include <cstring>
#include <new>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// Bounds the prepared x at a few megabytes, and the length of any one running sum.
constexpr int64_t kMaxPrepared = 1 << 20;
constexpr int64_t kMaxDepth = 16 << 10;
// A wide kernel reads this many columns in a row if it can: a page or more, which prefetches well.
constexpr int64_t kWideColumns = 8192;
// The depth is split until there are about this many blocks to share, each worth a thread's while.
constexpr int64_t kEnoughBlocks = 8;
constexpr int64_t kMinSliceBytes = 128 << 10;

// All that decides the order of the additions. It depends on the shapes alone, so that results do
// not change with the number of threads.
struct Split {
  int64_t rows;    // in a block
  int64_t slices;  // parts of the depth that are summed apart, and added in order at the end
  int64_t slice_depth;
  int64_t depth;  // in a block
};

int64_t BlockRows(const Product& p) {
  const int64_t blocks = CeilDiv(p.rows, kMaxBlockRows);
  return blocks == 1 ? p.rows : RoundUp(CeilDiv(p.rows, blocks), 12);  // whole register tiles
}

// The most columns in a block. Its sums and the part of x in use stay in a 512 KB L2 cache.
int64_t BlockColumns(const ProductKernel& kernel, int64_t rows) {
  int64_t sums = 48 << 10;
  if (kernel.reach == Reach::kWholeRows) {
    sums = 64 << 10;
  } else if (rows <= kFewRows) {
    sums = kernel.reach == Reach::kWide ? 16 << 10 : 3 << 10;
  }
  return Min(kWideColumns, sums / rows) / kernel.column_step * kernel.column_step;
}

// Each slice has sums of its own, and starts its streams of weights anew. So two slices may have
// sums of 1/24 the size of their weights, and each doubling beyond that, a quarter as much.
bool SlicesPay(const Product& p, const ProductKernel& kernel, double weight_bytes, int64_t slices) {
  const double column_bytes = p.depth * weight_bytes / slices;
  const int64_t sum_bytes = BlockRows(p) * kernel.word_bytes;
  if (column_bytes * p.columns < kMinSliceBytes) return false;
  // Pieces of less than a page read slowly. Slices would cut up [N, K] weights, and with [K, N]
  // they spare a narrow layer from being cut into columns.
  if (kernel.reach == Reach::kAny && column_bytes < 4096) return false;
  if (kernel.reach == Reach::kWholeRows && slices == 2 && p.columns <= 1024) return true;
  return column_bytes >= 6 * slices * slices * sum_bytes;
}

Split SplitFor(const Product& p, const ProductKernel& kernel, double weight_bytes) {
  const int64_t rows = BlockRows(p);
  const int64_t blocks =
      p.groups * CeilDiv(p.rows, rows) *
      CeilDiv(p.columns, kernel.reach == Reach::kAny ? kernel.column_step : kWideColumns);
  int64_t slices = 1;
  if (blocks < kEnoughBlocks) {
    while (2 * slices * blocks <= kEnoughBlocks && SlicesPay(p, kernel, weight_bytes, 2 * slices)) {
      slices *= 2;
    }
    slices = Max(slices, Min(p.depth / kMaxDepth, 64));
  }
  const int64_t slice_depth = RoundUp(Max(CeilDiv(p.depth, slices), 1), kernel.depth_step);
  const int64_t most = Min(kMaxDepth, kMaxPrepared / rows);
  const int64_t passes =
      CeilDiv(slice_depth, kernel.short_depth ? Min(kernel.short_depth, most) : most);
  return {rows, Max(CeilDiv(p.depth, slice_depth), 1), slice_depth,
          RoundUp(CeilDiv(slice_depth, passes), kernel.depth_step)};
}

int64_t MatrixOf(const Product& p, int64_t group) {
  if (!p.index) return group;
  const int64_t index = p.index[group];
  return Clamp(index < 0 ? index + p.stack : index, 0, p.stack - 1);
}

class ProductJob {
 public:
  ProductJob(const Product& p, const ProductKernel& kernel, double weight_bytes, int threads)
      : p_(p), kernel_(kernel), split_(SplitFor(p, kernel, weight_bytes)) {
    row_blocks_ = CeilDiv(p.rows, split_.rows);
    max_columns_ = BlockColumns(kernel, split_.rows);
    // A task is as narrow as the kernel allows, and a thread joins up the neighbours that it
    // claims. A wide kernel instead gets the widest tasks that leave threads idle for no more
    // than 1/16 of the time.
    task_columns_ = kernel.column_step;
    if (kernel.reach != Reach::kAny) {
      const int64_t others = p.groups * row_blocks_ * split_.slices;
      int64_t parts = CeilDiv(p.columns, max_columns_);
      while (16 * others * parts < 15 * RoundUp(others * parts, threads)) ++parts;
      task_columns_ = RoundUp(CeilDiv(p.columns, parts), kernel.column_step);
    }
    column_tasks_ = CeilDiv(p.columns, task_columns_);
    max_columns_ =
        task_columns_ * (split_.slices > 1 ? 1 : Min(max_columns_ / task_columns_, column_tasks_));
    if (split_.slices > 1) ReserveSlices();
  }

  int64_t tasks() const { return p_.groups * row_blocks_ * split_.slices * column_tasks_; }

  void Run(int64_t task, int64_t end) const {
    while (task < end) {
      const int64_t first = task % column_tasks_;
      const int64_t count =
          Min(Min(end - task, column_tasks_ - first), max_columns_ / task_columns_);
      RunColumns(task / column_tasks_, first, count);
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
  int64_t SumsBytes() const {
    return RoundUp(split_.rows * Stride(max_columns_) * kernel_.word_bytes, 64);
  }

  void ReserveSlices() {
    thread_local Scratch scratch;
    const int64_t counters = tasks() / split_.slices, bytes = tasks() * SumsBytes();
    slices_ = scratch.Reserve(bytes + counters * sizeof(*finished_));
    finished_ = reinterpret_cast<std::atomic<int32_t>*>(slices_ + bytes);
    for (int64_t i = 0; i < counters; ++i) new (finished_ + i) std::atomic<int32_t>(0);
  }

  char* SliceSums(int64_t strip, int64_t task) const {
    return slices_ + (strip * column_tasks_ + task) * SumsBytes();
  }

  // A strip is one slice of one block of rows of one group.
  void RunColumns(int64_t strip, int64_t first, int64_t count) const {
    const int64_t slice = strip % split_.slices, row_block = strip / split_.slices;
    Block block;
    block.group = row_block / row_blocks_;
    block.matrix = MatrixOf(p_, block.group);
    block.row = row_block % row_blocks_ * split_.rows;
    block.rows = Min(split_.rows, p_.rows - block.row);
    block.column = first * task_columns_;
    block.columns = Min(count * task_columns_, p_.columns - block.column);

    thread_local Scratch scratch;
    thread_local Prepared prepared;
    const int64_t x_bytes = RoundUp(split_.rows, kPreparedRowStep) *
                            (split_.depth + kPreparedPadding) * kernel_.word_bytes;
    char* x = scratch.Reserve(x_bytes + (slices_ ? 0 : SumsBytes()));
    const Sums sums = {slices_ ? SliceSums(strip, first) : x + x_bytes,
                       Stride(count * task_columns_)};
    std::memset(sums.data, 0, block.rows * sums.stride * kernel_.word_bytes);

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
    if (!slices_) return kernel_.finish(p_, block, sums);

    // Whichever thread ends a task's last slice adds them all up, in a fixed order.
    if (++finished_[row_block * column_tasks_ + first] < split_.slices) return;
    char* total = SliceSums(row_block * split_.slices, first);
    for (int64_t other = 1; other < split_.slices; ++other) {
      kernel_.add(SliceSums(row_block * split_.slices + other, first), total,
                  block.rows * sums.stride);
    }
    kernel_.finish(p_, block, {total, sums.stride});
  }

  static inline std::atomic<uint64_t> jobs_{0};

  const Product& p_;
  const ProductKernel kernel_;
  const Split split_;
  const uint64_t id_ = ++jobs_;
  int64_t row_blocks_, max_columns_, task_columns_, column_tasks_;
  char* slices_ = nullptr;
  std::atomic<int32_t>* finished_ = nullptr;
};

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

void NoteWeightsOf(const QuantizedProduct& p) {
  NoteStack(p, p.w.data, p.panels * p.words * kPanel * sizeof(uint32_t));
  NoteStack(p, p.scale, p.panels * p.scale_groups * kPanel * sizeof(float));
}

// Readies the memory, and returns how many threads to use: none if there is nothing to compute.
template <class Problem>
int Start(const Problem& p, double weight_bytes, const Pool& pool) {
  if (p.groups == 0 || p.rows == 0 || p.columns == 0) return 0;
  const int64_t results = p.groups * p.rows * p.columns;
  PrepareOutput(p.out.data, results * ElementBytes(p.out.type));
  NoteWeightsOf(p);
  const double weights = static_cast<double>(p.groups) * p.depth * p.columns;
  return ThreadsFor(pool, weights * weight_bytes + 5.0 * results, weights * p.rows);
}

template <class Problem>
void RunBlocks(const Problem& p, ProductKernel (*choose)(const Problem&, int64_t),
               double weight_bytes, Pool& pool) {
  const int threads = Start(p, weight_bytes, pool);
  if (threads == 0) return;
  const ProductJob job(p, choose(p, BlockRows(p)), weight_bytes, threads);
  ParallelFor(pool, threads, job.tasks(),
              [&job](int64_t begin, int64_t end) { job.Run(begin, end); });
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
  if (p.groups == 1 && !p.index && Max(p.depth, p.columns) <= 8) {
    // Many rows times one tiny matrix are many tiny products that share it.
    p.groups = p.x_groups = p.rows;
    p.rows = 1;
  }
  const int weight_bytes = ElementBytes(p.w.type);
  if (!IsTiny(p)) return RunBlocks(problem, kernels.dense, weight_bytes, pool);
  if (const int threads = Start(p, weight_bytes, pool)) {
    const int64_t step = CeilDiv(8 * kTinyElements, p.depth * p.columns);
    ParallelFor(pool, threads, CeilDiv(p.groups, step), [&](int64_t begin, int64_t end) {
      kernels.tiny(p, begin * step, Min(end * step, p.groups));
    });
  }
}

void Run(const Int8Product& p, const Kernels& kernels, Pool& pool) {
  RunBlocks(p, kernels.int8, 1, pool);
}

void Run(const QuantizedProduct& p, const Kernels& kernels, Pool& pool) {
  RunBlocks(p, kernels.quantized, p.bits / 8.0, pool);
}

}  // namespace bfc::cpu
