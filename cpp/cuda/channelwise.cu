// bias_add and axpy, and their gradients.

#include "cuda/numbers.h"
#include "cuda/reduce.h"

namespace bfc::cuda {
namespace {

// Treats the arrays as flat, so that accesses are whole and aligned whatever the channels' sizes.
template <class In, class Out>
struct MapKernel {
  using T = Wide<In>;
  // An H100 needs about 32 KB in flight on each multiprocessor; this gives 64 KB for each operand.
  static constexpr int kResidentBlocks = 4, kLoads = 4;
  static constexpr int kWidth = 16 / sizeof(In), kElements = kThreads * kLoads * kWidth;
  struct Shared {};
  Channelwise p;
  int64_t size;

  // The per-channel values for `count` elements from `first` on.
  BFC_DEVICE Vector<T, kWidth> Values(int64_t first, int count) const {
    const int64_t run = p.inner == 1 ? first : first / p.inner, row = run / p.channels;
    const int64_t group = p.groups == 1 ? 0 : row / p.outer;
    int64_t i = first - run * p.inner, channel = run - row * p.channels, o = row - group * p.outer;
    const T* from = static_cast<const T*>(p.values) + group * p.channels;
    if (p.inner == 1 && channel + count <= p.channels)
      return LoadSome<kWidth>(from + channel, count);
    Vector<T, kWidth> values = {};
    if (i + count <= p.inner) {
      BFC_UNROLL for (T& value : values.words) value = from[channel];
      return values;
    }
    BFC_ROLLED for (int j = 0; j < kWidth; ++j) {
      // Shifting keeps the indices constant, and so the vector in registers.
      BFC_UNROLL for (int k = 1; k < kWidth; ++k) values.words[k - 1] = values.words[k];
      if (j < count) values.words[kWidth - 1] = from[channel];
      if (++i == p.inner) i = 0, ++channel;
      if (channel == p.channels) channel = 0, ++o;
      if (o == p.outer) o = 0, from += p.channels;
    }
    return values;
  }

  // A thread writes only what it has read, so the result may be x itself.
  BFC_DEVICE void operator()(int64_t block, Shared&) const {
    const auto start = [&](int i) {
      return block * kElements + (i * kThreads + threadIdx.x) * kWidth;
    };
    Vector<In, kWidth> x[kLoads], y[kLoads] = {};
    BFC_UNROLL for (int i = 0; i < kLoads; ++i) {
      const int count = Filled(size - start(i), kWidth);
      x[i] = LoadSome<kWidth>(static_cast<const In*>(p.x.data) + start(i), count);
      if (p.y.data) y[i] = LoadSome<kWidth>(static_cast<const In*>(p.y.data) + start(i), count);
    }
    BFC_ROLLED for (int i = 0; i < kLoads && start(i) < size; ++i) {
      const int count = Filled(size - start(i), kWidth);
      const Vector<T, kWidth> values = Values(start(i), count);
      T z[kWidth];
      BFC_UNROLL for (int j = 0; j < kWidth; ++j) {
        z[j] = p.y.data ? fma(values[j], x[0][j], y[0][j]) : x[0][j] + values[j];
      }
      Activate(z, p.activation);
      StoreSome(static_cast<Out*>(p.out.data) + start(i), z, count);
      BFC_UNROLL for (int k = 1; k < kLoads; ++k) x[k - 1] = x[k], y[k - 1] = y[k];
    }
  }
};

template <class T>
struct StoreSum {
  T* sums;
  BFC_DEVICE void operator()(int64_t index, T total) const { sums[index] = total; }
};

// A team of `ways` threads sums one channel, or if the channels lie last, kWidth adjacent ones.
// Its vectors are numbered across outer and inner, and dealt out to the threads in turn.
template <class G, class X, bool kTimesX, int kWidth>
struct SumKernel {
  using T = Wide<G>;
  // Each thread has 128 bytes in flight.
  static constexpr int kResidentBlocks = 2, kLoads = kTimesX ? 4 : 8;
  static constexpr int kRounds = 16;  // sums have two levels, which keeps long ones accurate
  using Shared = T[kWidth][kThreads];
  ChannelSum p;
  SplitSums<T, StoreSum<T>> sums;
  int ways;
  int64_t run_vectors, team_blocks;

  // Adds up the vectors from `first` to `last`, `ways` apart, of the channel at `index`.
  BFC_DEVICE void Add(int64_t index, int64_t first, int64_t last, T (&totals)[kWidth]) const {
    Vector<T, kWidth> scale = {};
    BFC_UNROLL for (int j = 0; j < kWidth; ++j) {
      if (kTimesX && p.dx)
        scale.words[j] = static_cast<const T*>(p.scale)[index + (p.inner == 1 ? j : 0)];
    }
    const int64_t row = p.channels * p.inner, group = index / p.channels;
    const int64_t step = ways / run_vectors * row + ways % run_vectors * kWidth;
    const int along = ways % run_vectors;
    int64_t i = first % run_vectors, left = CeilDiv(last - first, ways);
    int64_t next =
        (group * (p.outer - 1) + first / run_vectors) * row + index * p.inner + i * kWidth;
    while (left > 0) {
      T recent[kWidth] = {};
      BFC_ROLLED for (int round = 0; round < kRounds && left > 0; ++round, left -= kLoads) {
        Vector<G, kWidth> g[kLoads] = {};
        Vector<X, kWidth> x[kLoads] = {};
        int64_t at[kLoads];
        BFC_UNROLL for (int k = 0; k < kLoads; ++k) {
          at[k] = next;
          if (k < left) g[k] = At<Vector<G, kWidth>>(static_cast<const G*>(p.g.data) + next);
          if (kTimesX && k < left)
            x[k] = At<Vector<X, kWidth>>(static_cast<const X*>(p.x.data) + next);
          next += step, i += along;
          if (i >= run_vectors) i -= run_vectors, next += row - run_vectors * kWidth;
        }
        BFC_UNROLL for (int k = 0; k < kLoads; ++k) {
          BFC_UNROLL for (int j = 0; j < kWidth; ++j) {
            recent[j] = fma(g[k][j], kTimesX ? x[k][j] : 1, recent[j]);
          }
          if (!kTimesX || !p.dx || k >= left) continue;
          Vector<X, kWidth> dx = {};
          BFC_UNROLL for (int j = 0; j < kWidth; ++j) dx.Set(j, Narrow<X>(g[k][j] * scale[j]));
          StoreWhole(static_cast<X*>(p.dx) + at[k], dx);
        }
      }
      BFC_UNROLL for (int j = 0; j < kWidth; ++j) totals[j] += recent[j];
    }
  }

  BFC_DEVICE void operator()(int64_t block, Shared& shared) const {
    // Adjacent threads read adjacent vectors: they are of different teams if the channels lie last.
    const bool last = p.inner == 1;
    const int teams = kThreads / ways, stride = last ? teams : 1, outputs = last ? kWidth : 1;
    const int team = last ? threadIdx.x % teams : threadIdx.x / ways;
    const int way = threadIdx.x / stride % ways;
    const int64_t index = (block % team_blocks * teams + team) * outputs,
                  split = block / team_blocks;
    const int64_t vectors = p.outer * run_vectors,
                  share = CeilDiv(vectors, sums.splits * ways) * ways;
    T totals[kWidth] = {};
    if (index < sums.count)
      Add(index, split * share + way, Min(vectors, (split + 1) * share), totals);
    BFC_UNROLL for (int j = 1; j < kWidth; ++j) totals[0] += last ? 0 : totals[j];
    AddAcrossThreads(totals, way, ways, stride, shared);
    BFC_UNROLL for (int j = 0; j < kWidth; ++j) {
      if (way == 0 && j < outputs && index < sums.count) sums.Put(split, index + j, totals[j]);
    }
  }
};

template <class G, class X, bool kTimesX, int kWidth>
void SumInVectors(const ChannelSum& p, const Device& device) {
  using T = Wide<G>;
  using Kernel = SumKernel<G, X, kTimesX, kWidth>;
  const bool last = p.inner == 1;
  const int64_t count = p.groups * p.channels, run_vectors = last ? 1 : p.inner / kWidth;
  const int64_t teams = last ? count / kWidth : count, vectors = p.outer * run_vectors;
  // Threads with enough to read, but never so many that a warp's reads cease to be adjacent.
  const int most = last ? kThreads / PowerOfTwo(p.channels / kWidth, 32) : kThreads;
  const int least = last ? 1 : PowerOfTwo(run_vectors, 32);
  const int ways = Max(least, PowerOfTwo(vectors / (2 * Kernel::kLoads), most));
  const int64_t team_blocks = CeilDiv(teams, kThreads / ways);
  // Several waves of blocks, so that the last, ragged one matters little.
  const int64_t wanted =
      Min(CeilDiv(24 * device.multiprocessors, team_blocks), vectors / (4 * Kernel::kLoads * ways));
  const auto sums =
      SplitSums<T, StoreSum<T>>::Plan(device, {static_cast<T*>(p.sums)}, count, wanted);
  Launch(device, Kernel{p, sums, ways, run_vectors, team_blocks}, team_blocks * sums.splits);
  Complete(device, sums);
}

template <class G, class X, bool kTimesX>
void Sum(const ChannelSum& p, const Device& device) {
  constexpr int kWidth = 16 / sizeof(G);
  const bool whole = (p.inner == 1 ? p.channels : p.inner) % kWidth == 0;
  if (whole && IsAligned(p.g.data, 16) && IsAligned(p.x.data, 16) && IsAligned(p.dx, 16)) {
    SumInVectors<G, X, kTimesX, kWidth>(p, device);
  } else {
    SumInVectors<G, X, kTimesX, 1>(p, device);
  }
}

// Calls `run` with a value of the narrow type, and one of the other, which is the same or wide.
template <class Run>
void WithTypes(Type narrow, Type other, Run run) {
  if (narrow == Type::kF64) return run(double{}, double{});
  if (narrow == Type::kF32) return run(float{}, float{});
  if (narrow == Type::kBF16) return other == narrow ? run(BF16{}, BF16{}) : run(BF16{}, float{});
  other == narrow ? run(F16{}, F16{}) : run(F16{}, float{});
}

}  // namespace

void Run(const Channelwise& p, const Device& device) {
  const int64_t size = p.groups * p.outer * p.channels * p.inner;
  WithTypes(p.x.type, p.out.type, [&](auto x, auto out) {
    using Kernel = MapKernel<decltype(x), decltype(out)>;
    Launch(device, Kernel{p, size}, CeilDiv(size, Kernel::kElements));
  });
}

void Run(const ChannelSum& problem, const Device& device) {
  ChannelSum p = problem;
  if (p.groups == 0 || p.channels == 0) return;
  if (p.inner == 0) p.outer = 0, p.inner = 1;
  if (p.channels == 1) p.inner *= Max(p.outer, 1), p.outer = Min(p.outer, 1);
  WithTypes(p.x.data ? p.x.type : p.g.type, p.g.type, [&](auto x, auto g) {
    using G = decltype(g);
    p.x.data ? Sum<G, decltype(x), true>(p, device) : Sum<G, G, false>(p, device);
  });
}

}  // namespace bfc::cuda
