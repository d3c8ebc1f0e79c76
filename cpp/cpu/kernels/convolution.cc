// The float kernels for convolutions, their gradients and pooling. window_kernels.h describes them.

#include "cpu/kernels/entries.h"
#include "cpu/kernels/gathered_tiles.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kCount = kLanes<float>;

void Fill(float* to, int64_t count, float value) {
  for (int64_t i = 0; i < count; i += kCount) Store(to + i, Splat(value));
}

void Stage(const PixelLine& line) {
  auto [from, stride, before, count, after, channels, gate, padding, to, pitch] = line;
  Fill(to, before * pitch, padding);
  to += before * pitch;
  float* const end = to + count * pitch;
  if (!gate && stride == channels && pitch == channels) channels *= count, count = Min(count, 1);
  for (; count > 0; --count, from += stride, to += pitch) {
    int64_t i = 0;
    const auto copy = [&, from = from, gate = gate, to = to](int64_t at, auto lanes) {
      const F32 values = lanes.template Get<float>(from + at);
      Store(to + at, gate ? values * lanes.template Get<float>(gate + at) : values);
    };
    for (; i + kCount <= channels; i += kCount) copy(i, Whole{});
    if (i == channels) continue;
    if (i == 0) {
      copy(0, Part{channels & (kCount - 1)});
    } else {
      Store(to + i, F32{});
      copy(channels - kCount, Whole{});
    }
  }
  Fill(end, after * pitch, padding);
}

template <class Element>
void PackElements(const Strip& strip, const Element* w, float* to) {
  const int64_t* const offsets = strip.step_offsets;
  const int64_t steps = strip.steps, columns = strip.columns, stride = strip.column_stride;
  const int64_t pitch = RoundUp(columns, kCount);
  if (stride == 1 && columns >= kCount) {
    for (int64_t step = 0; step < steps; ++step, to += pitch) {
      const Element* const row = w + offsets[step];
      int64_t i = 0;
      for (; i + kCount <= columns; i += kCount) Store(to + i, Load<float>(row + i));
      if (i == columns) continue;
      Store(to + i, F32{});
      Store(to + columns - kCount, Load<float>(row + columns - kCount));
    }
    return;
  }
  const auto is_run = [&](int64_t step) {
    if (step < 0 || offsets[step + kCount - 1] - offsets[step] != kCount - 1) return false;
    int64_t gaps = 0;
    BFC_UNROLL for (int i = 0; i < kCount; ++i) gaps |= offsets[step + i] - i - offsets[step];
    return gaps == 0;
  };
  for (int64_t column = 0; column < columns; column += kCount) {
    const int64_t count = Min(kCount, columns - column);
    for (int64_t step = 0; step < steps;) {
      if (const int64_t first = Min(step, steps - kCount); is_run(first)) {
        const Element* const corner = w + offsets[first] + column * stride;
        F32 square[kCount];
        BFC_UNROLL for (int i = 0; i < kCount; ++i) {
          square[i] = i < count ? Load<float>(corner + i * stride) : F32{};
        }
        Transpose(square);
        BFC_UNROLL for (int i = 0; i < kCount; ++i) {
          Store(to + (first + i) * pitch + column, square[i]);
        }
        step = first + kCount;
      } else {
        Element gathered[kCount] = {};
        for (int64_t i = 0; i < count; ++i) gathered[i] = w[offsets[step] + (column + i) * stride];
        Store(to + step++ * pitch + column, Load<float>(gathered));
      }
    }
  }
}

void Pack(const Strip& strip, float* to) {
  WithElements<float>(strip.from, [&](auto* w) {
    if constexpr (sizeof *w > 1) PackElements(strip, w + strip.first, to);
  });
}

template <Combine kCombine>
BFC_INLINE F32 Combined(F32 sum, F32 x, F32 w) {
  if (kCombine == Combine::kLargest) {
    // The bits that equal values share are those of +0 if either is.
    const F32 larger = sum > x ? sum : sum == x ? F32(U32(sum) & U32(x)) : x;
    return sum != sum ? sum : larger;
  }
  return Madd(x, w, sum);
}

template <Combine kCombine, int kRows, int kVectors>
__attribute__((noinline)) void GatheredTile(const GatheredProduct& p, const TileRows& rows) {
  const int64_t* fetch_offsets = rows.fetch_offsets;
  constexpr bool kIsMax = kCombine == Combine::kLargest;
  const float* x[kRows];
  F32 tile[kRows][kVectors];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    x[r] = rows.x[r];
    BFC_UNROLL for (F32& sum : tile[r]) sum = kIsMax ? Splat(-__builtin_inff()) : F32{};
  }
  const float* w = p.strip;
  const auto add_step = [&](int64_t offset) BFC_INLINE_LAMBDA {
    F32 weights[kVectors] = {};
    if constexpr (!kIsMax) {
      BFC_UNROLL for (F32& weight : weights) weight = InRegister(Load<float>(w)), w += kCount;
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 value = kCombine == Combine::kAllColumns
                              ? Splat(x[r][offset])
                              : Load<float>(x[r] + offset + v * kCount);
        tile[r][v] = Combined<kCombine>(tile[r][v], value, weights[v]);
      }
    }
  };
  const int64_t *step = p.step_offsets, *const end = step + p.steps;
  if constexpr (kCombine == Combine::kAllColumns) {
    static_assert(kStepsForEachFetch == 2);
    for (const uintptr_t upcoming = p.upcoming; end - step >= 2; step += 2) {
      Prefetch<true>(upcoming + *fetch_offsets++);
      add_step(step[0]), add_step(step[1]);
    }
    if (step < end) add_step(*step);
  } else {
    _Pragma("GCC unroll 1") for (; step < end; ++step) add_step(*step);
  }
  const auto each = [&](auto use) BFC_INLINE_LAMBDA {
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) use(tile[r][v], (r * kVectors + v) * kCount);
    }
  };
  if (const float* const from = rows.from) {
    each([&](F32& sum, int at) BFC_INLINE_LAMBDA {
      const F32 earlier = Load<float>(from + at);
      sum = kIsMax ? Combined<kCombine>(sum, earlier, F32{}) : sum + earlier;
    });
  }
  if (rows.out_offsets) return FinishInRegisters(*p.destination, rows.out_offsets, tile);
  float* const to = rows.to;
  each([&](F32& sum, int at) BFC_INLINE_LAMBDA { Store(to + at, sum); });
}

using TileFunction = decltype(&GatheredTile<Combine::kAllColumns, 1, 1>);

template <Combine kCombine, int kRows>
TileFunction TileOf(int64_t vectors) {
  TileFunction tile = nullptr;
  WithConstant<kTileVectors>(vectors,
                             [&](auto width) { tile = GatheredTile<kCombine, kRows, width>; });
  return tile;
}

void Multiply(const GatheredProduct& p) {
  const int64_t vectors = CeilDiv(p.columns, kCount);
  const auto tile_of = [&](auto rows) {
    return p.combine == Combine::kAllColumns  ? TileOf<Combine::kAllColumns, rows>(vectors)
           : p.combine == Combine::kOwnColumn ? TileOf<Combine::kOwnColumn, rows>(vectors)
                                              : TileOf<Combine::kLargest, rows>(vectors);
  };
  const TileFunction tall = tile_of(std::integral_constant<int, kTileRows>{}),
                     low = tile_of(std::integral_constant<int, kTileRows - 1>{});
  const int64_t fetches = p.steps / kStepsForEachFetch;
  ForGatheredTiles(p, fetches, true,
                   [&](const TileRows& rows) { (rows.count == kTileRows ? tall : low)(p, rows); });
}

void RouteToLargest(const PoolWindow& window) {
  const int64_t* const offsets = window.tap_offsets;
  ForVectors<float>(window.channels, [=](int64_t i, auto lanes) {
    const auto get = [=](const float* p) { return lanes.template Get<float>(p + i); };
    F32 largest = Splat(__builtin_nanf(""));  // so that the first tap is taken
    I32 chosen = {};
    for (int32_t tap = 0; tap < window.taps; ++tap) {
      const F32 value = offsets[tap] < 0 ? Splat(-__builtin_inff()) : get(window.x + offsets[tap]);
      const auto stays = largest >= value;
      largest = stays ? largest : value, chosen = stays ? chosen : Splat(tap);
    }
    const F32 gradient = get(window.g);
    for (int32_t tap = 0; tap < window.taps; ++tap) {
      if (offsets[tap] < 0) continue;
      float* const to = window.out + offsets[tap];
      lanes.Put(to + i, get(to) + (chosen == tap ? gradient : F32{}));
    }
  });
}

}  // namespace

const WindowKernels kWindowKernels = {kCount, kTileRows, kTileVectors,  Stage,
                                      Pack,   Multiply,  RouteToLargest};

}  // namespace bfc::cpu::BFC_ISA
