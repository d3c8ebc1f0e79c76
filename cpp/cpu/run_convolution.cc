// Shares convolutions and max pooling among threads.

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/arithmetic.h"
#include "cpu/convolution_plan.h"
#include "cpu/convolution_weights.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/run.h"
#include "cpu/winograd.h"

namespace bfc::cpu {
namespace {

// The sums of the strips that a thread takes together. They stay in L2, beside the inputs.
constexpr int64_t kMaxSumsBytes = 256 << 10;
constexpr int64_t kMaxRoundedBytes = 2 << 20;
// With a smaller share of the outputs in the interior, the borders' own passes cost too much.
constexpr double kLeastInterior = 0.8;

// A convolution with no input dilation, whose outputs lie `out_strides` apart.
class Job {
 public:
  Job(const Convolution& p, const ConvolutionPlan& plan, const Stager& stager,
      const ConvolutionWeights& weights, const PerAxis& out_strides, const WindowKernels& kernels)
      : p_(p),
        plan_(plan),
        stager_(stager),
        weights_(weights),
        out_strides_(out_strides),
        strip_floats_(kernels.tile_vectors * kernels.lanes),
        // A tile may write a few rows too many.
        sums_floats_(RoundUp((Volume(plan.box) + kernels.tile_rows) * strip_floats_, 16)) {}

  void Run(Pool& pool) const {
    const int64_t strips = plan_.strips.count;
    const int64_t most = IsDepthwise(p_) ? 1
                         : HasOnePass()  ? strips
                                         : Max(kMaxSumsBytes / sizeof(float) / sums_floats_, 1);
    ParallelFor(pool, plan_.threads, plan_.tasks, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      const int64_t floats = kMaxStripSteps * strip_floats_ + stager_.floats() +
                             (HasOnePass() ? 1 : Min(most, strips)) * sums_floats_;
      float* const room = reinterpret_cast<float*>(scratch.Reserve(floats * sizeof(float)));
      Rows rows;
      for (int64_t count; begin < end; begin += count) {
        count = std::min({end - begin, strips - begin % strips, most});
        RunBlock(begin / strips, {begin % strips, count}, rows, room);
      }
    });
  }

 private:
  // What a thread keeps from one block to the next.
  struct Rows {
    int64_t part = -1;
    const float* x = nullptr;
    PerAxis sizes = {};
    std::vector<int64_t> x_offsets, out_offsets;
  };

  bool HasOnePass() const {
    return weights_.strip_steps >= static_cast<int64_t>(weights_.x_offsets.size());
  }

  // `part` numbers a group of a box.
  void RunBlock(int64_t part, Range strips, Rows& rows, float* room) const {
    float *const packed = room, *const staged = packed + kMaxStripSteps * strip_floats_;
    float* const sums = staged + stager_.floats();
    const int64_t group = part % plan_.groups, depth = weights_.x_offsets.size();
    const Box box = BoxAt(p_, plan_.box, part / plan_.groups);
    if (IsDepthwise(p_)) {
      const Range own = plan_.strips.At(strips.first);
      rows.x = stager_.Read(box, own.first, own.count, staged);
    } else if (part != rows.part) {
      rows.x = stager_.Read(box, group * p_.channels, p_.channels, staged), rows.part = part;
    }
    if (box.sizes != rows.sizes) {
      ListOffsets(rows.sizes = box.sizes, stager_.pixel_strides(), rows.x_offsets);
      ListOffsets(box.sizes, out_strides_, rows.out_offsets);
    }
    const auto columns_of = [&](int64_t strip) {
      const Range own = plan_.strips.At(strip % plan_.strips.count);
      return Range{group * p_.columns + own.first, own.count};
    };
    for (int64_t step = 0; step < depth; step += weights_.strip_steps) {
      const int64_t steps = Min(weights_.strip_steps, depth - step);
      const bool is_last = step + steps == depth;
      for (int64_t i = 0; i < strips.count; ++i) {
        const Range columns = columns_of(strips.first + i);
        weights_.Pack(step, steps, columns, packed);
        // After its last strip, a thread usually goes on to the next columns.
        const bool turns = i + 1 == strips.count;
        const uintptr_t upcoming =
            turns && !is_last
                ? weights_.Start(step + steps, columns_of(strips.first).first)
                : weights_.Start(turns ? 0 : step, columns_of(strips.first + i + 1).first);
        const Destination to =
            DestinationOf(p_, Dot(box.first, out_strides_), columns.first, rows.out_offsets.data());
        weights_.multiply({weights_.combine, rows.x, rows.x_offsets.data(),
                           &weights_.x_offsets[step], Volume(box.sizes), steps, columns.count,
                           packed, sums + (HasOnePass() ? 0 : i * sums_floats_), step == 0,
                           is_last ? &to : nullptr, upcoming, weights_.fetch_offsets.data(),
                           weights_.fetches});
      }
    }
  }

  const Convolution& p_;
  const ConvolutionPlan& plan_;
  const Stager& stager_;
  const ConvolutionWeights& weights_;
  const PerAxis out_strides_;
  const int64_t strip_floats_, sums_floats_;
};

PerAxis OutStrides(const Windows& p) {
  return DenseStrides(Each(p, &WindowAxis::outputs), p.groups * p.columns);
}

void MoveOutput(Convolution& p, int64_t floats) {
  p.out += floats;
  if (p.epilogue.residual) p.epilogue.residual += floats;
}

// Without weights, it takes the largest value of each window.
void RunFloats(const Convolution& p, const PerAxis& out_strides, const WindowKernels& kernels,
               Pool& pool, float padding) {
  const ConvolutionPlan plan = PlanConvolution(p, kernels, pool.size());
  const bool is_depthwise = IsDepthwise(p);
  const int64_t widest = CeilDiv(CeilDiv(p.groups, kernels.lanes), plan.strips.count);
  const Stager stager(
      p, plan.box,
      {is_depthwise ? widest * kernels.lanes : p.channels, is_depthwise, padding, p.gate}, kernels);
  Job(p, plan, stager, FloatWeights(p, plan, stager, kernels), out_strides, kernels).Run(pool);
}

// The outputs along an axis whose windows meet no padding.
Range Interior(const WindowAxis& axis) {
  const int64_t first = Min(CeilDiv(Max(axis.padding, 0), axis.stride), axis.outputs);
  const int64_t room = axis.inputs + axis.padding - (axis.taps - 1) * axis.dilation;
  return {first, Clamp(CeilDiv(Max(room, 0), axis.stride), first, axis.outputs) - first};
}

// For a depthwise layer, staging takes as long as the sums. So the interior of a large image is run
// apart from its borders, and is read in place.
void RunPlain(Convolution p, const PerAxis& out_strides, const Kernels& kernels, Pool& pool,
              float padding = 0) {
  PerAxis inside;
  for (int a = 0; a < kImageAxes; ++a) inside[a] = Interior(p.axes[a]).count;
  const bool is_split = IsDepthwise(p) && !p.gate && p.groups % kernels.windows->lanes == 0 &&
                        Volume(inside) >= kLeastInterior * Volume(Each(p, &WindowAxis::outputs));
  for (int a = 1; is_split && a < kImageAxes; ++a) {
    const auto part = [&](int64_t first, int64_t count) {
      Convolution own = p;
      own.axes[a].outputs = count, own.axes[a].padding -= first * p.axes[a].stride;
      MoveOutput(own, first * out_strides[a]);
      return own;
    };
    const auto [first, count] = Interior(p.axes[a]);
    for (const Range border :
         {Range{0, first}, {first + count, p.axes[a].outputs - first - count}}) {
      if (!border.count) continue;
      RunFloats(part(border.first, border.count), out_strides, *kernels.windows, pool, padding);
    }
    p = part(first, count);
  }
  RunFloats(p, out_strides, *kernels.windows, pool, padding);
}

void RunPlain(const QuantizedConvolution& p, const PerAxis& out_strides, const Kernels& kernels,
              Pool& pool) {
  const WindowKernels& windows = *kernels.windows;
  const ConvolutionPlan plan = PlanConvolution(p, windows, pool.size());
  const Stager stager(p, plan.box, {p.channels, false, 0, p.gate}, windows);
  Job(p, plan, stager, QuantizedWeights(p, plan, stager, kernels), out_strides, windows).Run(pool);
}

// With an input dilation, the outputs along an axis fall into phases, each of which meets inputs
// with only some of the taps. Each phase is a plain convolution, so no zero is multiplied.
// This makes `p` into phase `phase` of its axis `a`, and returns false if that has no tap.
bool TakePhase(Convolution& p, int a, int64_t phase, int64_t period) {
  WindowAxis& axis = p.axes[a];
  const int64_t spread = axis.input_dilation, every = spread / std::gcd(spread, axis.dilation);
  const auto position = [&](int64_t tap) {
    return phase * axis.stride + tap * axis.dilation - axis.padding;
  };
  int64_t tap = 0;
  while (tap < axis.taps && position(tap) % spread != 0) ++tap;
  axis.outputs = CeilDiv(axis.outputs - phase, period), axis.input_dilation = 1;
  if (tap == axis.taps) return false;
  p.strides.first += tap * p.strides.taps[a], p.strides.taps[a] *= every;
  axis.padding = -position(tap) / spread, axis.taps = CeilDiv(axis.taps - tap, every);
  axis.stride = axis.stride * period / spread, axis.dilation = axis.dilation * every / spread;
  return true;
}

// Gives outputs that meet no input the epilogue of zero, as a depthwise layer of one padded tap.
void RunWithoutTaps(Convolution p, const PerAxis& out_strides, const Kernels& kernels, Pool& pool) {
  static constexpr float kZero = 0;
  for (WindowAxis& axis : p.axes) axis = {1, axis.outputs, 1, 1, 1, 1, axis.outputs};
  p.groups *= p.columns, p.channels = p.columns = 1;
  p.w = {&kZero, Type::kF32}, p.strides = {}, p.gate = nullptr;
  RunPlain(p, out_strides, kernels, pool);
}

template <class Problem>
void RunPhases(const Problem& p, int a, PerAxis out_strides, bool has_taps, const Kernels& kernels,
               Pool& pool) {
  if (a == kImageAxes) {
    return has_taps ? RunPlain(p, out_strides, kernels, pool)
                    : RunWithoutTaps(p, out_strides, kernels, pool);
  }
  const WindowAxis& axis = p.axes[a];
  const int64_t period = axis.input_dilation / std::gcd(axis.input_dilation, axis.stride);
  const int64_t stride = out_strides[a];
  out_strides[a] *= period;
  for (int64_t phase = 0; phase < Min(period, axis.outputs); ++phase) {
    Problem part = p;
    MoveOutput(part, phase * stride);
    const bool has_own = TakePhase(part, a, phase, period);
    RunPhases(part, a + 1, out_strides, has_taps && has_own, kernels, pool);
  }
}

// Rounds x once, a few images at a time, and convolves the words that this gives.
void RunRounded(const QuantizedConvolution& p, const Kernels& kernels, Pool& pool) {
  const int64_t images = p.axes[0].inputs, out_floats = OutStrides(p)[0];
  const int64_t in_image =
      Volume(Each(p, &WindowAxis::inputs)) / images * p.groups * p.channels / kBlock;
  const int64_t image_bytes = in_image * kRoundedBlockWords * sizeof(float);
  const int64_t most = CeilDiv(images, CeilDiv(images, Max(kMaxRoundedBytes / image_bytes, 1)));
  thread_local Scratch scratch;
  float* const rounded = reinterpret_cast<float*>(scratch.Reserve(most * image_bytes));
  for (int64_t image = 0; image < images; image += most) {
    QuantizedConvolution part = p;
    part.axes[0].inputs = part.axes[0].outputs = Min(most, images - image);
    constexpr int64_t kPiece = 64;
    const int64_t blocks = part.axes[0].inputs * in_image;
    const float* const x = p.x + image * in_image * kBlock;
    const int threads = ThreadsFor(pool.size(), blocks * kBlock * sizeof(float));
    ParallelFor(pool, threads, CeilDiv(blocks, kPiece), [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kPiece;
      kernels.quantized_windows->round(p.matrix, x + first * kBlock,
                                       Min(end * kPiece, blocks) - first,
                                       rounded + first * kRoundedBlockWords);
    });
    part.x = rounded, part.channels = p.channels / kBlock * kRoundedBlockWords;
    MoveOutput(part, image * out_floats);
    RunPhases(part, 1, OutStrides(p), true, kernels, pool);
  }
}

}  // namespace

void Run(const Convolution& p, const Kernels& kernels, Pool& pool) {
  const PerAxis strides = OutStrides(p);
  PrepareOutput(p.out, p.axes[0].outputs * strides[0] * sizeof(float));
  if (SuitsWinograd(p) && RunWinograd(p, nullptr, kernels, pool)) return;
  RunPhases(p, 1, strides, true, kernels, pool);
}

void Run(const QuantizedConvolution& p, const Kernels& kernels, Pool& pool) {
  PrepareOutput(p.out, p.axes[0].outputs * OutStrides(p)[0] * sizeof(float));
  if (p.matrix.quantize_x) return RunRounded(p, kernels, pool);
  const bool has_blocks = p.channels % kBlock == 0 && p.strides.channel == 1;
  if (has_blocks && SuitsWinograd(p) && RunWinograd(p, &p.matrix, kernels, pool)) return;
  RunPhases(p, 1, OutStrides(p), true, kernels, pool);
}

void Run(const MaxPool& p, const Kernels& kernels, Pool& pool) {
  Convolution largest;
  static_cast<Windows&>(largest) = p, largest.out = p.out;
  RunPlain(largest, OutStrides(p), kernels, pool, p.padding);
}

}  // namespace bfc::cpu
