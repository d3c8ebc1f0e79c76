// bias_add, axpy and their gradients.

#include <utility>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

int64_t Size(const ChannelView& v) { return v.groups * v.outer * v.channels * v.inner; }

// Calls `visit(i, c)` for each element, where c is its place in a per-channel array.
template <class Visit>
void ForElements(const ChannelView& v, Visit visit) {
  for (int64_t row = 0, i = 0; row < v.groups * v.outer; ++row) {
    for (int64_t c = row / v.outer * v.channels, end = c + v.channels; c < end; ++c) {
      for (int64_t j = 0; j < v.inner; ++j) visit(i++, c);
    }
  }
}

std::vector<ChannelView> Views(uint64_t seed) {
  Random r(seed);
  std::vector<ChannelView> views;
  for (int64_t size = 1; size <= 70; ++size) {
    views.push_back({r.Between(1, 3), r.Between(1, 20), size, 1});
    views.push_back({r.Between(1, 3), r.Between(1, 6), r.Between(1, 9), size});
  }
  // Short periods in long arrays, whose pieces start at any phase.
  for (int64_t period = 1; period <= 7; ++period) {
    views.push_back({r.Between(1, 2), r.Between(200, 30000) / period, period, 1});
    views.push_back({1, r.Between(100, 5000) / period, r.Between(1, 3), period});
  }
  for (int64_t size = 128; size <= 8192; size *= 2) {
    for (int64_t near : {size + r.Between(-1, 1), size + r.Between(2, size / 2)}) {
      views.push_back({r.Between(1, 2), r.Between(1, 4), near, 1});
      views.push_back({1, r.Between(1, 2), r.Between(1, 3), near});
      views.push_back({r.Between(1, 2), r.Between(1, 2), near / 32, r.Between(2, 60)});
    }
  }
  // Enough rows that each channel's sum comes in several parts.
  views.push_back({2, r.Between(129, 140), r.Between(1, 3) * 50, r.Between(7, 9)});
  views.push_back({1, r.Between(129, 140), 1, r.Between(2049, 2200)});
  views.push_back({1, r.Between(90000, 100000), 3, 1});
  views.insert(views.end(), {{0, 2, 3, 4}, {2, 0, 3, 4}, {2, 3, 0, 4}, {2, 3, 4, 0}});
  return views;
}

// It must not reach a neighbouring channel's result.
void MaybePlantInfinity(Array& array, Random& random) {
  if (array.size() && random.OneIn(4)) array.Set(random.Between(0, array.size() - 1), INFINITY);
}

void CheckMap(Checker& checker, const ChannelView& view, Type type, Type out_type, bool axpy) {
  if (!checker.BeginOneOfMany(Size(view))) return;
  Random& random = checker.random;
  const Type wide = Wide(type);
  Array x(type, Size(view), random, 4);
  MaybePlantInfinity(x, random);
  const Array y = axpy ? Array(type, Size(view), random, 4) : Array();
  const Array values(wide, view.groups * view.channels, random, 4);
  Result out(out_type, Size(view));
  if (out_type == type && random.OneIn(3)) out.initial = &x;
  const auto activation = static_cast<Activation>(random.OneIn(3) ? random.Between(1, 4) : 0);
  ForElements(view, [&](int64_t i, int64_t c) {
    const double a = axpy ? values[c] * x[i] : x[i], b = axpy ? y[i] : values[c];
    // A sum has one right value. A multiply-add may be fused or not.
    const Estimate z = axpy ? Estimate{a + b, 3 * Epsilon(wide) * (std::abs(a) + std::abs(b))}
                            : Estimate{Round(a + b, wide)};
    out.Expect(i, Activate(z, activation, wide));
  });
  const Input from = out.initial ? out.array.input() : x.input();
  checker.Check(Channelwise{view, from, y.input(), values.data(), activation, out.array.output()},
                {&out});
}

enum class Sum { kPlain, kTimesX, kWithDx };

void CheckSum(Checker& checker, const ChannelView& view, Type x_type, Type g_type, Sum kind) {
  if (!checker.BeginOneOfMany(Size(view))) return;
  Random& random = checker.random;
  const Type wide = Wide(x_type);
  const int64_t count = view.groups * view.channels;
  const bool with_dx = kind == Sum::kWithDx;
  Array g(g_type, Size(view), random);
  MaybePlantInfinity(g, random);
  const Array x = kind == Sum::kPlain ? Array() : Array(x_type, Size(view), random);
  const Array scale = with_dx ? Array(wide, count, random) : Array();
  Result sums(wide, count), dx(x_type, with_dx ? Size(view) : 0);
  std::vector<Estimate> totals(count);
  ForElements(view, [&](int64_t i, int64_t c) {
    const double term = x.data() ? g[i] * x[i] : g[i];
    totals[c].value += term;
    totals[c].error += 8 * Epsilon(wide) * std::abs(term);
    if (with_dx) dx.Expect(i, {Round(g[i] * scale[c], wide)});
  });
  for (int64_t c = 0; c < count; ++c) sums.Expect(c, totals[c]);
  checker.Check(ChannelSum{view, g.input(), x.input(), scale.data(), sums.array.data(),
                           with_dx ? dx.array.data() : nullptr},
                {&sums, &dx});
}

}  // namespace

void SweepChannelwise(Checker& checker) {
  // The type of x, and that of the result or of g.
  constexpr std::pair<Type, Type> kTypes[] = {{Type::kF32, Type::kF32},   {Type::kF64, Type::kF64},
                                              {Type::kBF16, Type::kBF16}, {Type::kBF16, Type::kF32},
                                              {Type::kF16, Type::kF16},   {Type::kF16, Type::kF32}};
  uint64_t seed = 300;
  for (const auto& [type, other] : kTypes) {
    for (const ChannelView& view : Views(++seed)) {
      for (bool axpy : {false, true}) CheckMap(checker, view, type, other, axpy);
      if (other == type) CheckSum(checker, view, type, other, Sum::kPlain);
      for (Sum kind : {Sum::kTimesX, Sum::kWithDx}) CheckSum(checker, view, type, other, kind);
    }
  }
}

}  // namespace bfc::tests
