#include "cpu/winograd.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "cpu/arithmetic.h"
#include "cpu/memory.h"

namespace bfc::cpu {
namespace {

constexpr int kPoints = 16, kTaps = 9;
// With fewer of any of these, the transforms take as long as they save.
constexpr int64_t kFewestChannels = 32, kFewestColumns = 32, kFewestSquares = 16;
// The transformed weights of so many channels and the sums of a block stay in L2.
constexpr int64_t kChunk = 64, kMaxSquares = 98;
constexpr int64_t kMaxInputBytes = 2 << 20;  // of a block, once they are transformed
// What transforming a vector of weights or of inputs costs, in multiply-adds for each point.
constexpr double kWeightCost = 8, kInputCost = 6;
// Points that are a power of two apart would share one set of the cache.
constexpr int64_t kSpareFloats = 16;
constexpr int64_t kLineBytes = 64;

int64_t SquaresAlong(const WindowAxis& axis) { return CeilDiv(axis.outputs, 2); }
int64_t Squares(const Windows& p) {
  return p.axes[0].outputs * SquaresAlong(p.axes[2]) * SquaresAlong(p.axes[3]);
}

// Packs a few channels' taps as floats, in the order in which they are stored.
class TapPacker {
 public:
  TapPacker(const Convolution& p, const QuantizedProduct* matrix, int64_t columns,
            const Kernels& kernels)
      : p_(p), matrix_(matrix), kernels_(kernels), channels_(matrix ? kBlock : 16) {
    const int64_t down = p.strides.taps[2], across = p.strides.taps[3];
    const int64_t next_channel = p.strides.channel, bytes = ElementBytes(p.w.type);
    if (matrix) {
      rows_ = {nullptr, channels_, 0, 3 * channels_, channels_, 1};
      constexpr int64_t kWordBytes = kPanel * sizeof(uint32_t);
      for (int64_t panel = 0; panel < CeilDiv(columns, kPanel); ++panel) {
        for (int tap = 0; tap < kTaps; ++tap) {
          AddLines((panel * matrix->words + TapOffset(tap) / kBlock * matrix->bits) * kWordBytes,
                   kChunk / kBlock * matrix->bits * kWordBytes);
        }
      }
    } else {
      const bool taps_lead = std::abs(across) > std::abs(next_channel);
      const int64_t tap_rows = taps_lead ? channels_ : 1;
      rows_ = {nullptr,
               channels_,
               0,
               (down < 0 ? -3 : 3) * tap_rows,
               (across < 0 ? -1 : 1) * tap_rows,
               taps_lead ? 1 : kTaps};
      first_row_ = -2 * (Min(rows_.down, 0) + Min(rows_.across, 0));
      offsets_.resize(kTaps * channels_);
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const int64_t offset = TapOffset(tap);
        const int64_t row = first_row_ + tap / 3 * rows_.down + tap % 3 * rows_.across;
        for (int64_t i = 0; i < channels_; ++i) {
          offsets_[row + i * rows_.next_channel] = offset + i * next_channel;
        }
        for (int64_t i = 0; p.strides.column == 1 && i < kChunk; ++i) {
          AddLines((offset + i * next_channel) * bytes, columns * bytes);
        }
        for (int64_t i = 0; p.strides.column != 1 && i < columns; ++i) {
          AddLines((i * p.strides.column + (taps_lead ? offset : tap * kChunk)) * bytes,
                   kChunk * bytes);
        }
      }
    }
    fetches = CeilDiv(fetch_offsets.size(), kPoints);
    fetch_offsets.resize(fetches * kPoints + kMaxStripSteps);
  }

  int64_t channels() const { return channels_; }

  PackedTaps Pack(int64_t channel, Range columns, float* to) const {
    PackedTaps taps = rows_;
    taps.pitch = RoundUp(columns.count, kernels_.windows->lanes);
    taps.first = to + first_row_ * taps.pitch;
    for (int64_t tap = 0; matrix_ && tap < kTaps; ++tap) {
      kernels_.quantized_windows->pack_floats(
          {matrix_, Element(channel, 0) + TapOffset(tap), channels_, columns.first, columns.count},
          to + tap * channels_ * taps.pitch);
    }
    if (matrix_) return taps;
    kernels_.windows->pack({p_.w, Element(channel, columns.first), offsets_.data(),
                            kTaps * channels_, p_.strides.column, columns.count},
                           to);
    return taps;
  }

  // Where a chunk's strip starts in memory.
  uintptr_t Start(int64_t channel, int64_t column) const {
    if (!matrix_) {
      return reinterpret_cast<uintptr_t>(p_.w.data) +
             Element(channel, column) * ElementBytes(p_.w.type);
    }
    const int64_t word =
        column / kPanel * matrix_->words + Element(channel, 0) / kBlock * matrix_->bits;
    return reinterpret_cast<uintptr_t>(matrix_->w.data) + word * kPanel * sizeof(uint32_t);
  }

  std::vector<int64_t> fetch_offsets;  // from there to its lines
  int64_t fetches;                     // how many of those each point's product fetches

 private:
  int64_t Element(int64_t channel, int64_t column) const {
    return p_.strides.first + channel * p_.strides.channel + column * p_.strides.column;
  }
  int64_t TapOffset(int64_t tap) const {
    return tap / 3 * p_.strides.taps[2] + tap % 3 * p_.strides.taps[3];
  }
  void AddLines(int64_t first, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kLineBytes) fetch_offsets.push_back(first + at);
  }

  const Convolution& p_;
  const QuantizedProduct* const matrix_;
  const Kernels& kernels_;
  const int64_t channels_;
  PackedTaps rows_;
  int64_t first_row_ = 0;
  std::vector<int64_t> offsets_;
};

class Job {
 public:
  Job(const Convolution& p, const QuantizedProduct* matrix, const WinogradPlan& plan,
      const Kernels& kernels)
      : p_(p),
        plan_(plan),
        kernels_(kernels),
        packer_(p, matrix, plan.strips.At(0).count, kernels),
        zeros_(p.channels),
        row_offsets_(plan.squares),
        step_offsets_(kChunk) {
    std::iota(step_offsets_.begin(), step_offsets_.end(), 0);
    for (int64_t row = 0; row < plan.squares; ++row) row_offsets_[row] = row * kChunk;
    const WindowKernels& windows = *kernels.windows;
    const int64_t strip_floats = windows.tile_vectors * windows.lanes;
    input_stride_ = plan.squares * kChunk + kSpareFloats;
    weight_stride_ = kChunk * strip_floats + kSpareFloats;
    sums_stride_ = RoundUp((plan.squares + windows.tile_rows) * strip_floats, 32) + kSpareFloats;
    packed_floats_ = kTaps * packer_.channels() * strip_floats;
  }

  // Whether a tap has only zeros, as in a causal mask. The inputs under it must not count at all,
  // but the transforms would add and subtract them, and leave their rounding errors. A mask is the
  // same throughout, so the first channels and columns tell.
  bool IsMasked() const {
    alignas(kLineBytes) float room[kTaps * kBlock * kPanel];
    const PackedTaps taps = packer_.Pack(0, {0, kPanel}, room);
    for (int tap = 0; tap < kTaps; ++tap) {
      bool is_empty = true;
      for (int64_t i = 0; is_empty && i < taps.channels; ++i) {
        const int64_t row = tap / 3 * taps.down + tap % 3 * taps.across + i * taps.next_channel;
        const float* const weights = taps.first + row * taps.pitch;
        is_empty = std::all_of(weights, weights + kPanel, [](float w) { return w == 0; });
      }
      if (is_empty) return true;
    }
    return false;
  }

  bool Run(Pool& pool) const {
    static std::atomic<uint64_t> calls{0};
    const uint64_t call = ++calls;
    std::atomic<bool> is_finite{true};
    const int64_t input_floats = CeilDiv(p_.channels, kChunk) * kPoints * input_stride_;
    const int64_t floats =
        input_floats + kPoints * (weight_stride_ + sums_stride_) + packed_floats_;
    ParallelFor(pool, plan_.threads, plan_.tasks, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      thread_local Room room;
      if (room.call != call) {
        room.inputs = reinterpret_cast<float*>(scratch.Reserve(floats * sizeof(float)));
        room.weights = room.inputs + input_floats;
        room.sums = room.weights + kPoints * weight_stride_;
        room.packed = room.sums + kPoints * sums_stride_;
        room.call = call, room.block = room.weights_for = -1;
      }
      for (int64_t task = begin; task < end; ++task) {
        if (!RunTask(task / plan_.strips.count, task % plan_.strips.count, room)) is_finite = false;
      }
    });
    return is_finite;
  }

 private:
  // A thread's memory, and what it holds from the task before.
  struct Room {
    uint64_t call = 0;
    float *inputs, *weights, *sums, *packed;
    int64_t block, weights_for;
  };

  // Calls `use(row, image, top, left)` with the first output of each of the squares.
  template <class Use>
  void ForSquares(Range squares, Use use) const {
    const int64_t across = SquaresAlong(p_.axes[3]), down = SquaresAlong(p_.axes[2]);
    int64_t j = squares.first % across, i = squares.first / across % down;
    for (int64_t row = 0, image = squares.first / across / down; row < squares.count; ++row) {
      use(row, image, 2 * i, 2 * j);
      if (++j == across) j = 0, ++i;
      if (i == down) i = 0, ++image;
    }
  }

  void TransformInputs(Range squares, float* to) const {
    const WindowAxis &down = p_.axes[2], &across = p_.axes[3];
    ForSquares(squares, [&](int64_t row, int64_t image, int64_t top, int64_t left) {
      const float* pixels[kPoints];
      for (int at = 0; at < kPoints; ++at) {
        const int64_t i = top + at / 4 - down.padding, j = left + at % 4 - across.padding;
        const bool is_inside = 0 <= i && i < down.inputs && 0 <= j && j < across.inputs;
        pixels[at] = is_inside
                         ? p_.x + ((image * down.inputs + i) * across.inputs + j) * p_.channels
                         : zeros_.data();
      }
      for (int64_t channel = 0; channel < p_.channels; channel += kChunk) {
        kernels_.winograd->inputs(pixels, channel, Min(kChunk, p_.channels - channel),
                                  to + channel / kChunk * kPoints * input_stride_ + row * kChunk,
                                  input_stride_);
      }
    });
  }

  bool Finish(Range squares, Range columns, const float* sums) const {
    const int64_t height = p_.axes[2].outputs, width = p_.axes[3].outputs;
    const int64_t pitch = RoundUp(columns.count, kernels_.windows->lanes);
    int64_t offsets[4] = {};
    const Destination to = DestinationOf(p_, 0, columns.first, offsets);
    bool is_finite = true;
    ForSquares(squares, [&](int64_t row, int64_t image, int64_t top, int64_t left) {
      for (int at = 0; at < 4; ++at) {
        const int64_t i = top + at / 2, j = left + at % 2;
        offsets[at] =
            i < height && j < width ? ((image * height + i) * width + j) * p_.columns : -1;
      }
      is_finite &= kernels_.winograd->finish(sums + row * pitch, sums_stride_, columns.count, to);
    });
    return is_finite;
  }

  bool RunTask(int64_t block, int64_t strip, Room& room) const {
    const int64_t first = block * plan_.squares;
    const Range squares = {first, Min(plan_.squares, Squares(p_) - first)};
    const Range columns = plan_.strips.At(strip);
    if (room.block != block) TransformInputs(squares, room.inputs), room.block = block;
    for (int64_t channel = 0; channel < p_.channels; channel += kChunk) {
      const int64_t channels = Min(kChunk, p_.channels - channel);
      const int64_t key = strip * p_.channels + channel;
      for (int64_t i = 0; i < channels && room.weights_for != key; i += packer_.channels()) {
        const PackedTaps taps = packer_.Pack(channel + i, columns, room.packed);
        kernels_.winograd->weights(taps, room.weights + i * taps.pitch, weight_stride_);
      }
      room.weights_for = key;
      const uintptr_t upcoming =
          channel + channels < p_.channels
              ? packer_.Start(channel + channels, columns.first)
              : packer_.Start(0, plan_.strips.At((strip + 1) % plan_.strips.count).first);
      const float* const inputs = room.inputs + channel / kChunk * kPoints * input_stride_;
      for (int point = 0; point < kPoints; ++point) {
        kernels_.windows->multiply(
            {Combine::kAllColumns, inputs + point * input_stride_, row_offsets_.data(),
             step_offsets_.data(), squares.count, channels, columns.count,
             room.weights + point * weight_stride_, room.sums + point * sums_stride_, channel == 0,
             nullptr, upcoming, &packer_.fetch_offsets[point * packer_.fetches], packer_.fetches});
      }
    }
    return Finish(squares, columns, room.sums);
  }

  const Convolution& p_;
  const WinogradPlan& plan_;
  const Kernels& kernels_;
  const TapPacker packer_;
  const std::vector<float> zeros_;
  std::vector<int64_t> row_offsets_, step_offsets_;
  int64_t input_stride_, weight_stride_, sums_stride_, packed_floats_;
};

}  // namespace

bool SuitsWinograd(const Convolution& p) {
  const auto is_plain = [](const WindowAxis& axis, int64_t taps) {
    return axis.taps == taps && axis.stride == 1 && axis.dilation == 1 && axis.input_dilation == 1;
  };
  const WindowAxis& deep = p.axes[1];
  const int64_t pixels = Volume(Each(p, &WindowAxis::outputs));
  return is_plain(deep, 1) && deep.inputs == 1 && deep.outputs == 1 && deep.padding == 0 &&
         is_plain(p.axes[2], 3) && is_plain(p.axes[3], 3) && p.groups == 1 && !p.gate &&
         p.channels % 16 == 0 && p.channels >= kFewestChannels && p.columns >= kFewestColumns &&
         kFewestSquares * kPoints * p.channels * int64_t{sizeof(float)} <= kMaxInputBytes &&
         // Squares that hang over the edge waste work.
         Squares(p) >= kFewestSquares && 3 * Squares(p) <= pixels;
}

WinogradPlan PlanWinograd(const Windows& p, const WindowKernels& kernels, int available) {
  const int64_t squares = Squares(p), depth = kPoints * p.channels;
  const int threads = ThreadsFor(available, 0, 1.0 * squares * depth * p.columns);
  const int64_t most = Min(kMaxSquares, kMaxInputBytes / sizeof(float) / depth);
  WinogradPlan plan = {};
  double best = INFINITY;
  for (int vectors = kernels.tile_vectors; vectors > 0; vectors /= 2) {
    const Strips strips = StripsOf(p, kernels.lanes, vectors);
    for (int64_t blocks = CeilDiv(squares, most);; blocks += 1 + blocks / 16) {
      const int64_t rows = CeilDiv(squares, blocks), tasks = CeilDiv(squares, rows) * strips.count;
      // A thread transforms a block's inputs once for all the strips that it takes.
      const double shared = Clamp(tasks / threads, 1, strips.count);
      const double cost = StripCost(strips, rows, kernels) + kWeightCost * strips.Width() +
                          kInputCost * rows / kernels.lanes / shared;
      const double time = cost * Rounds(tasks, threads);
      if (time < best) best = time, plan = {rows, strips, tasks, int(Min(threads, tasks))};
      if (rows <= kernels.tile_rows || tasks >= 16 * threads) break;
    }
  }
  return plan;
}

bool RunWinograd(const Convolution& p, const QuantizedProduct* matrix, const Kernels& kernels,
                 Pool& pool) {
  const WinogradPlan plan = PlanWinograd(p, *kernels.windows, pool.size());
  const Job job(p, matrix, plan, kernels);
  return !job.IsMasked() && job.Run(pool);
}

}  // namespace bfc::cpu
