// bias_add, axpy and their gradients, in one pass over memory.
//
// The per-channel values are spread out in L1 to one for each element. Every layout, however short
// its runs, then takes the same straight vector loop.

#include "cpu/kernels/activations.h"

namespace bfc::cpu::BFC_ISA {
namespace {

// Calls `visit(channel, offset, length)` for each run that shares a channel, among `count`
// elements from `position` on. If inner is 1, a run is instead of consecutive channels.
template <class Visit>
BFC_INLINE void ForRuns(const ChannelView& view, int64_t position, int64_t count, Visit visit) {
  const int64_t channels = view.channels, inner = view.inner;
  int64_t channel = position / inner % channels;
  int64_t length = inner == 1 ? channels - channel : inner - position % inner;
  for (int64_t offset = 0; offset < count;) {
    visit(channel, offset, Min(length, count - offset));
    offset += length;
    length = inner == 1 ? channels : inner;
    channel = inner == 1 || channel + 1 == channels ? 0 : channel + 1;
  }
}

// Writes, for each element, the value of its channel. `to` needs room for one vector past the end,
// which is filled too, so that a loop may read it.
template <class T>
void Spread(const ChannelView& view, const T* values, int64_t position, int64_t count, T* to) {
  ForRuns(view, position, count, [&](int64_t channel, int64_t offset, int64_t length) {
    if (view.inner == 1) {
      __builtin_memcpy(to + offset, values + channel, length * sizeof(T));
    } else {
      const Vector<T> value = Splat(values[channel]);
      for (int64_t i = 0; i < length; i += kLanes<T>) Store(to + offset + i, value);
    }
  });
  Store(to + count, Vector<T>{});
}

// Does the reverse, adding up each channel's elements. `from` must be readable for one vector past
// its end.
template <class T>
void Gather(const ChannelView& view, const T* from, int64_t position, int64_t count, T* sums) {
  ForRuns(view, position, count, [&](int64_t channel, int64_t offset, int64_t length) {
    if (view.inner == 1) {
      __builtin_memcpy(sums + channel, from + offset, length * sizeof(T));
      return;
    }
    // Several sums hide the latency of the additions.
    constexpr int kWays = 4;
    Vector<T> total[kWays] = {};
    int64_t i = 0;
    for (; i + kWays * kLanes<T> <= length; i += kWays * kLanes<T>) {
      BFC_UNROLL for (int j = 0; j < kWays; ++j) {
        total[j] += Load<T>(from + offset + i + j * kLanes<T>);
      }
    }
    for (; i < length; i += kLanes<T>) {
      total[0] += KeepFirst<T>(Load<T>(from + offset + i), length - i);
    }
    sums[channel] = SumLanes((total[0] + total[1]) + (total[2] + total[3]));
  });
}

template <class T, class In, class Out>
void Map(const Channelwise& p, int64_t begin, int64_t end) {
  const In* x = static_cast<const In*>(p.x.data);
  const In* y = static_cast<const In*>(p.y.data);
  const int64_t period = p.channels * p.inner, group_size = p.outer * period;
  // If whole periods fit in a span, every span of a group has the same values. Short spans leave
  // L1 to the arrays.
  constexpr int kShortSpan = 1024;
  const bool repeats = period <= kSpan;
  const int64_t span = repeats ? Max(kShortSpan / period, 1) * period : kShortSpan;
  alignas(kCacheLine) T values[kSpan + kLanes<T>];
  while (begin < end) {
    const int64_t group = begin / group_size, stop = Min(end, (group + 1) * group_size);
    for (int64_t i = begin; i < stop; i += span) {
      const int64_t count = Min(span, stop - i);
      if (i == begin || !repeats) {
        Spread(p, static_cast<const T*>(p.values) + group * p.channels, i, count, values);
      }
      Apply<true>(x + i, y ? y + i : y, values, p.activation, count,
                  static_cast<Out*>(p.out.data) + i);
    }
    begin = stop;
  }
}

template <class T, class G, class X>
void Sum(const ChannelSum& p, const Patch& patch, T* sums) {
  alignas(kCacheLine) T totals[kSpan + kLanes<T>], scale[kSpan + kLanes<T>];
  __builtin_memset(totals, 0, (patch.width + kLanes<T>)*sizeof(T));
  if (p.dx) {
    Spread(p, static_cast<const T*>(p.scale) + patch.group * p.channels, patch.start, patch.width,
           scale);
  }
  const int64_t first = patch.group * patch.end + patch.start;
  // Adds `count` elements of several rows that lie `apart`, in one pass over the totals.
  const auto add = [&](auto with_x, auto rows, int64_t at, int64_t apart, int64_t count) {
    constexpr bool kWithX = decltype(with_x)::value;
    constexpr int kRows = decltype(rows)::value;
    const G* g = static_cast<const G*>(p.g.data) + at;
    const X* x = kWithX ? static_cast<const X*>(p.x.data) + at : nullptr;
    X* dx = kWithX && p.dx ? static_cast<X*>(p.dx) + at : nullptr;
    ForVectors<T>(count, [&, g, x, dx, apart](int64_t i, auto lanes) BFC_INLINE_LAMBDA {
      static_cast<void>(x);  // Without `kWithX`, Clang would warn that its capture is unused.
      Vector<T> values[kRows], sum = {};
      BFC_UNROLL for (int j = 0; j < kRows; ++j) {
        const int64_t e = i + j * apart;
        KeepAhead(g + e, kWithX ? 2048 : 1024);
        values[j] = lanes.template Get<T>(g + e);
        if constexpr (kWithX) {
          KeepAhead(x + e);
          sum = Madd(values[j], lanes.template Get<T>(x + e), sum);
        } else {
          sum = j ? sum + values[j] : values[j];
        }
      }
      Store(totals + i, Load<T>(totals + i) + sum);
      if (!dx) return;
      const Vector<T> factor = Load<T>(scale + i);
      BFC_UNROLL for (int j = 0; j < kRows; ++j) {
        KeepAhead(dx + i + j * apart);
        lanes.Put(dx + i + j * apart, values[j] * factor);
      }
    });
  };
  // Rows far apart make several long streams. The last row is left out of those if it is short.
  const auto add_all = [&](auto with_x) {
    constexpr int kRows = decltype(with_x)::value ? 2 : kMemoryStreams;
    const bool ragged = patch.start + (patch.rows - 1) * patch.stride + patch.width > patch.end;
    const int64_t run = (patch.rows - ragged) / kRows;
    for (int64_t row = 0; row < run; ++row) {
      add(with_x, std::integral_constant<int, kRows>{}, first + row * patch.stride,
          run * patch.stride, patch.width);
    }
    for (int64_t row = run * kRows; row < patch.rows; ++row) {
      add(with_x, std::integral_constant<int, 1>{}, first + row * patch.stride, 0,
          Min(patch.width, patch.end - patch.start - row * patch.stride));
    }
  };
  p.x.data ? add_all(std::true_type{}) : add_all(std::false_type{});
  // A span of several periods is folded in half until one is left, which keeps the sum accurate.
  const int64_t period = p.channels * p.inner;
  for (int64_t copies = patch.width / period; copies > 1; copies = CeilDiv(copies, 2)) {
    const T* upper = totals + CeilDiv(copies, 2) * period;
    for (int64_t i = 0; i < copies / 2 * period; ++i) totals[i] += upper[i];
  }
  Gather(p, totals, patch.start, Min(patch.width, period), sums);
}

// Calls `use` with a value each of the arithmetic type, of `narrow`, and of `other`, which is
// one of those two.
template <class Use>
void WithTypes(Type narrow, Type other, Use use) {
  const auto half = [&](auto tag) {
    other == narrow ? use(float{}, tag, tag) : use(float{}, tag, float{});
  };
  switch (narrow) {
    case Type::kBF16:
      return half(BF16{});
    case Type::kF16:
      return half(F16{});
    case Type::kF64:
      return use(double{}, double{}, double{});
    case Type::kF32:
      return use(float{}, float{}, float{});
    case Type::kI8:
    case Type::kI32:
    case Type::kU8:
      Refused();
  }
}

}  // namespace

void MapChannels(const Channelwise& p, int64_t begin, int64_t end) {
  WithTypes(p.x.type, p.out.type, [&](auto t, auto in, auto out) {
    Map<decltype(t), decltype(in), decltype(out)>(p, begin, end);
  });
}

void SumChannels(const ChannelSum& p, const Patch& patch, void* sums) {
  WithTypes(p.x.data ? p.x.type : p.g.type, p.g.type, [&](auto t, auto x, auto g) {
    Sum<decltype(t), decltype(g), decltype(x)>(p, patch, static_cast<decltype(t)*>(sums));
  });
}

}  // namespace bfc::cpu::BFC_ISA
