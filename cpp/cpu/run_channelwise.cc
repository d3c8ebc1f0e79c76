// Cuts the channelwise ops into pieces and shares them among threads.

#include <cstring>
#include <memory>

#include "cpu/arithmetic.h"
#include "cpu/huge_pages.h"
#include "cpu/memory.h"
#include "cpu/run.h"

namespace bfc::cpu {
namespace {

// Running sums in float32 stay accurate to about 1e-6 over this many terms.
constexpr int64_t kPatchRows = 128;

// An empty array's other sizes may be too large to multiply.
int64_t Elements(const ChannelView& v) {
  return v.groups && v.outer && v.channels && v.inner ? v.groups * v.outer * v.channels * v.inner
                                                      : 0;
}

// How the `[outer, channels * inner]` elements of a group are cut into patches. It depends on the
// shapes alone, so that sums do not change with the number of threads.
class Patches {
 public:
  explicit Patches(const ChannelView& v) : v_(v), period_(v.channels * v.inner) {
    // Short rows are joined into one span. Long ones are cut into whole channels, and a channel
    // that is longer than a span into pieces.
    stride_ = period_ * Clamp(kSpan / period_, 1, CeilDiv(v.outer, 8));
    pieces_ = CeilDiv(v.inner, kSpan);
    width_ = pieces_ > 1 ? RoundUp(CeilDiv(v.inner, pieces_), 16)
                         : Min(stride_, kSpan / v.inner * v.inner);
    pieces_ = CeilDiv(v.inner, width_);
    across_ = pieces_ > 1 ? v.channels * pieces_ : CeilDiv(stride_, width_);
    down_ = CeilDiv(v.outer * period_, stride_ * kPatchRows);
  }

  int64_t count() const { return v_.groups * down_ * across_; }
  // How many patches add to each channel's sum.
  int64_t parts() const { return down_ * pieces_; }

  // Patch `i`, and which of the `groups * parts` rows of partial sums it writes to.
  std::pair<Patch, int64_t> operator[](int64_t i) const {
    const int64_t across = i % across_, band = i / across_, piece = across % pieces_;
    const int64_t offset =
        pieces_ > 1 ? across / pieces_ * v_.inner + piece * width_ : across * width_;
    const int64_t width = Min(width_, pieces_ > 1 ? v_.inner - piece * width_ : stride_ - offset);
    const int64_t start = band % down_ * kPatchRows * stride_ + offset, end = v_.outer * period_;
    const int64_t rows = Min(kPatchRows, CeilDiv(end - start, stride_));
    return {{band / down_, start, end, stride_, rows, width}, band * pieces_ + piece};
  }

 private:
  const ChannelView v_;
  const int64_t period_;
  int64_t stride_, pieces_, width_, across_, down_;
};

template <class T>
void AddParts(const T* partial, int64_t parts, int64_t channels, T* sums) {
  constexpr int64_t kStep = 256;
  for (int64_t first = 0; first < channels; first += kStep) {
    const int64_t count = Min(kStep, channels - first);
    double totals[kStep];
    std::memset(totals, 0, count * sizeof(double));
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t c = 0; c < count; ++c) totals[c] += partial[part * channels + first + c];
    }
    for (int64_t c = 0; c < count; ++c) sums[first + c] = totals[c];
  }
}

template <class T>
void RunSum(const ChannelSum& p, const Kernels& kernels, Pool& pool) {
  T* const sums = static_cast<T*>(p.sums);
  const int64_t elements = Elements(p);
  if (elements == 0) {
    for (int64_t i = 0; i < p.groups * p.channels; ++i) sums[i] = 0;
    return;
  }
  const int64_t x_bytes = p.x.data ? elements * ElementBytes(p.x.type) : 0;
  if (p.dx) PrepareOutput(p.dx, x_bytes);
  const Patches patches(p);
  const int64_t parts = patches.parts();
  const std::unique_ptr<T[]> buffer(parts > 1 ? new T[p.groups * parts * p.channels] : nullptr);
  T* const partial = buffer ? buffer.get() : sums;
  const int threads = ThreadsFor(pool.size(), elements * ElementBytes(p.g.type) + 2 * x_bytes);
  ParallelFor(pool, threads, patches.count(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [patch, row] = patches[i];
      kernels.channel_sum(p, patch, partial + row * p.channels);
    }
  });
  for (int64_t g = 0; buffer && g < p.groups; ++g) {
    AddParts(partial + g * parts * p.channels, parts, p.channels, sums + g * p.channels);
  }
}

}  // namespace

void Run(const Channelwise& p, const Kernels& kernels, Pool& pool) {
  const int64_t elements = Elements(p), bytes = elements * ElementBytes(p.out.type);
  if (elements == 0) return;
  PrepareOutput(p.out.data, bytes);
  constexpr int64_t kStep = 4 * kSpan;
  const int threads = ThreadsFor(pool.size(), bytes * (p.y.data ? 3 : 2));
  ParallelFor(pool, threads, CeilDiv(elements, kStep), [&](int64_t begin, int64_t end) {
    kernels.channelwise(p, begin * kStep, Min(end * kStep, elements));
  });
}

void Run(const ChannelSum& p, const Kernels& kernels, Pool& pool) {
  p.g.type == Type::kF64 ? RunSum<double>(p, kernels, pool) : RunSum<float>(p, kernels, pool);
}

}  // namespace bfc::cpu
