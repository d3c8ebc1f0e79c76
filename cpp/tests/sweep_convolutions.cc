// Convolutions, their weights' gradients, and max pooling.

#include <cmath>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

int64_t Count(const Windows& p, int64_t WindowAxis::* field) {
  int64_t count = 1;
  for (const WindowAxis& axis : p.axes) count *= axis.*field;
  return count;
}

double WorkOf(const Windows& p) {
  return 1.0 * Count(p, &WindowAxis::outputs) * Count(p, &WindowAxis::taps) * p.groups *
         p.channels * p.columns;
}

// The input pixel that a tap of an output pixel reads, or -1 for padding.
int64_t PixelRead(const Windows& p, int64_t output, int64_t tap) {
  int64_t pixel = 0;
  for (int64_t a = kImageAxes - 1, stride = 1; a >= 0; stride *= p.axes[a--].inputs) {
    const WindowAxis& axis = p.axes[a];
    const int64_t at =
        output % axis.outputs * axis.stride + tap % axis.taps * axis.dilation - axis.padding;
    if (at < 0 || at % axis.input_dilation || at / axis.input_dilation >= axis.inputs) return -1;
    pixel += at / axis.input_dilation * stride, output /= axis.outputs, tap /= axis.taps;
  }
  return pixel;
}

// Calls `use(x, w, out)` with the three positions of each term, for weights [taps, channels, all].
template <class Use>
void ForTerms(const Windows& p, Use use) {
  const int64_t all = p.groups * p.columns;
  for (int64_t output = 0; output < Count(p, &WindowAxis::outputs); ++output) {
    for (int64_t tap = 0; tap < Count(p, &WindowAxis::taps); ++tap) {
      const int64_t pixel = PixelRead(p, output, tap);
      for (int64_t c = 0; pixel >= 0 && c < p.channels; ++c) {
        for (int64_t group = 0, n = 0; group < p.groups; ++group) {
          for (int64_t end = n + p.columns; n < end; ++n) {
            use((pixel * p.groups + group) * p.channels + c, (tap * p.channels + c) * all + n,
                output * all + n);
          }
        }
      }
    }
  }
}

Windows RandomWindows(int number, int64_t channels, int64_t columns, bool may_dilate_input) {
  Random random(number);
  Windows p;
  p.channels = channels, p.columns = columns;
  p.groups = channels * columns == 1 ? random.Between(1, 150) : random.Pick({1, 1, 2, 3});
  p.axes[0].inputs = p.axes[0].outputs = random.Between(1, 3);
  const int spatial = random.Between(1, 3);
  for (int a = kImageAxes - spatial; a < kImageAxes; ++a) {
    WindowAxis& axis = p.axes[a];
    axis.taps = random.Between(1, 6 - spatial);
    axis.stride = random.Pick({1, 1, 2, 3}), axis.dilation = random.Pick({1, 1, 2, 9});
    axis.input_dilation = may_dilate_input ? random.Pick({1, 1, 1, 2, 3, 4}) : 1;
    axis.outputs = random.Between(1, spatial == 1 ? 30 : 9 - 2 * spatial);
    const int64_t span = (axis.outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
    axis.padding = random.Pick({0, 0, 0, 1, 3, -1});
    axis.inputs = std::max<int64_t>(1, span / axis.input_dilation + random.Pick({1, 1, 0, -3}));
  }
  return p;
}

// A layer that keeps the size of its square images.
Windows Layer(int64_t images, int64_t side, int64_t taps, int64_t channels, int64_t columns,
              int64_t groups = 1) {
  Windows p;
  p.axes[0] = {images, images}, p.axes[2] = p.axes[3] = {side, side, taps, 1, 1, 1, taps / 2};
  p.groups = groups, p.channels = channels, p.columns = columns;
  return p;
}

Estimate ActivateImage(Estimate z, ImageActivation activation) {
  if (activation <= ImageActivation::kSilu) {
    return Activate(z, static_cast<Activation>(activation), Type::kF32);
  }
  const double share = activation == ImageActivation::kGelu
                           ? std::erfc(-z.value / std::sqrt(2)) / 2
                           : std::fmin(std::fmax(z.value + 3, 0), 6) / 6;
  // Neither is steeper than 1.5.
  return {z.value * share, 1.5 * z.error + 8 * Epsilon(Type::kF32) * std::fabs(z.value)};
}

// Rounding errors add up as a random walk does. A sum of `terms` gets that, with a wide margin.
Estimate SumOf(double value, double squares, int64_t terms) {
  const double error = 16 * Epsilon(Type::kF32) * std::sqrt(squares * (terms + 4));
  return {value, std::isfinite(value) ? error : 0};
}

// The operands of a convolution other than its weights, and what it must give.
class Case {
 public:
  Case(Convolution& p, Random& random, bool may_gate, bool has_infinity = false)
      : x(Type::kF32, Count(p, &WindowAxis::inputs) * p.groups * p.channels, random),
        out(Type::kF32, Count(p, &WindowAxis::outputs) * p.groups * p.columns),
        p_(p) {
    const auto optional = [&](Array& array, int64_t size) {
      if (!has_infinity && random.OneIn(2)) array = Array(Type::kF32, size, random);
      return array.data<float>();
    };
    if (has_infinity) x.Set(x.size() / 2, INFINITY);
    p.x = x.data<float>(), p.out = out.array.data<float>();
    p.epilogue = {optional(scale_, p.groups * p.columns), optional(bias_, p.groups * p.columns),
                  optional(residual_, out.array.size()),
                  static_cast<ImageActivation>(has_infinity ? 0 : random.Between(0, 6))};
    if (may_gate) p.gate = optional(gate_, p.axes[0].inputs * p.groups * p.channels);
  }

  void Expect(const std::vector<double>& w, const Array& rounded_x) {
    std::vector<double> inputs(x.size()), sums(out.array.size()), squares(sums.size());
    const int64_t in_pixel = p_.groups * p_.channels, in_image = x.size() / p_.axes[0].inputs;
    for (int64_t i = 0; i < x.size(); ++i) {
      inputs[i] = rounded_x[i] * (p_.gate ? gate_[i / in_image * in_pixel + i % in_pixel] : 1);
    }
    ForTerms(p_, [&](int64_t i, int64_t j, int64_t to) {
      const double term = inputs[i] * w[j];
      sums[to] += term, squares[to] += term * term;
    });
    for (size_t i = 0; i < sums.size(); ++i) {
      const int64_t n = i % (p_.groups * p_.columns);
      const double scaled = sums[i] * (scale_.size() ? scale_[n] : 1);
      const double bias = bias_.size() ? bias_[n] : 0, more = residual_.size() ? residual_[i] : 0;
      const Estimate z = SumOf(scaled + bias + more, squares[i] + bias * bias + more * more,
                               Count(p_, &WindowAxis::taps) * p_.channels);
      out.Expect(i, ActivateImage(z, p_.epilogue.activation));
    }
  }

  Array x;
  Result out;

 private:
  const Convolution& p_;
  Array scale_, bias_, residual_, gate_;
};

void CheckConvolution(Checker& checker, const Windows& windows, bool has_infinity = false) {
  if (!checker.BeginOneOfMany(WorkOf(windows), has_infinity)) return;
  Random& random = checker.random;
  Convolution p;
  static_cast<Windows&>(p) = windows;
  // The weights' axes lie in any order, and taps in either direction.
  int64_t* strides[] = {&p.strides.column, &p.strides.channel, &p.strides.taps[3],
                        &p.strides.taps[2], &p.strides.taps[1]};
  const int64_t sizes[] = {p.groups * p.columns, p.channels, p.axes[3].taps, p.axes[2].taps,
                           p.axes[1].taps};
  constexpr int kOrders[][5] = {{0, 1, 2, 3, 4}, {2, 3, 4, 1, 0}, {1, 0, 2, 3, 4}, {3, 2, 4, 0, 1}};
  int64_t size = 1;
  for (const int axis : kOrders[random.Between(0, 3)]) {
    const bool is_reversed = axis > 1 && random.OneIn(3);
    *strides[axis] = is_reversed ? -size : size;
    p.strides.first += is_reversed ? (sizes[axis] - 1) * size : 0, size *= sizes[axis];
  }
  const Array w(random.Pick({Type::kF32, Type::kF32, Type::kBF16, Type::kF16}), size, random);
  std::vector<double> plain(size);
  for (int64_t i = 0; i < size; ++i) {
    int64_t at = p.strides.first;
    for (int64_t axis = 0, rest = i; axis < 5; rest /= sizes[axis++]) {
      at += rest % sizes[axis] * *strides[axis];
    }
    plain[i] = w[at];
  }
  p.w = w.input();
  Case operands(p, random, random.OneIn(2), has_infinity);
  operands.Expect(plain, operands.x);
  checker.Check(p, {&operands.out});
}

// With 8-bit codes. sweep_quantized.cc covers the unpacking, which the products share.
void CheckQuantizedConvolution(Checker& checker, Windows windows, bool rounds) {
  if (windows.columns % 16) windows.groups = 1;
  if (!checker.BeginOneOfMany(WorkOf(windows))) return;
  Random& random = checker.random;
  QuantizedConvolution p;
  static_cast<Windows&>(p) = windows;
  QuantizedProduct& m = p.matrix;
  const int64_t depth = Count(p, &WindowAxis::taps) * p.channels, blocks = (depth + 31) / 32;
  const int64_t all = p.groups * p.columns;
  p.strides.channel = 1;
  for (int64_t a = kImageAxes - 1, stride = p.channels; a > 0; stride *= p.axes[a--].taps) {
    p.strides.taps[a] = stride;
  }
  m.panels = (all + 15) / 16, m.words = blocks * 8, m.quantize_x = rounds;
  m.group_size = random.Pick<int64_t>({32, 64, 32 * blocks + 32});
  m.scale_groups = (depth + m.group_size - 1) / m.group_size;
  const Array codes(Type::kI8, m.panels * m.words * 64, random);
  const Array scales(Type::kF32, m.panels * m.scale_groups * 16, random, 0.01);
  const Array zeros = random.OneIn(2) ? Array(Type::kI8, scales.size(), random) : Array();
  m.w = {codes.data(), Type::kI32}, m.scale.values.data = scales.data();
  m.zero_point = zeros.data<int8_t>();
  std::vector<double> plain(depth * all);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < all; ++n) {
      const int64_t group = (n / 16 * m.scale_groups + k / m.group_size) * 16 + n % 16;
      const double code = codes[((n / 16 * m.words + k / 4) * 16 + n % 16) * 4 + k % 4];
      plain[k * all + n] = (code - (zeros.size() ? zeros[group] : 0)) * scales[group];
    }
  }
  Case operands(p, random, !rounds);
  // Each value is well within half a step of a whole number of steps, so no rounding is in doubt.
  Array& x = operands.x;
  Array exact(Type::kF32, x.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    const double step = (1 + i / 32 % 5) / 512.0, code = i % 32 ? std::round(x[i] * 126) : -127;
    exact.Set(i, code * step), x.Set(i, (code + (rounds && i % 32 ? 0.3 : 0)) * step);
  }
  operands.Expect(plain, exact);
  checker.Check(p, {&operands.out});
}

void CheckWeightGradient(Checker& checker, const Windows& windows) {
  if (!checker.BeginOneOfMany(WorkOf(windows))) return;
  WeightGradient p = {windows};
  const int64_t pixels = Count(p, &WindowAxis::outputs), all = p.groups * p.columns;
  const Array x(Type::kF32, Count(p, &WindowAxis::inputs) * p.groups * p.channels, checker.random);
  const Array g(Type::kF32, pixels * all, checker.random);
  Result out(Type::kF32, Count(p, &WindowAxis::taps) * p.channels * all);
  p.x = x.data<float>(), p.g = g.data<float>(), p.out = out.array.data<float>();
  std::vector<double> sums(out.array.size()), squares(sums.size());
  ForTerms(p, [&](int64_t i, int64_t to, int64_t j) {
    const double term = double{p.x[i]} * p.g[j];
    sums[to] += term, squares[to] += term * term;
  });
  for (size_t i = 0; i < sums.size(); ++i) out.Expect(i, SumOf(sums[i], squares[i], pixels));
  checker.Check(p, {&out});
}

// The values are small whole numbers, so that there are ties and the gradient's sums are exact.
void CheckMaxPool(Checker& checker, const Windows& windows) {
  if (!checker.BeginOneOfMany(WorkOf(windows))) return;
  Random& random = checker.random;
  const int64_t channels = windows.groups;
  Array x(Type::kF32, Count(windows, &WindowAxis::inputs) * channels);
  Array g(Type::kF32, Count(windows, &WindowAxis::outputs) * channels);
  for (int64_t i = 0; i < x.size(); ++i) {
    x.Set(i, random.OneIn(20) ? random.Pick<double>({NAN, -INFINITY}) : random.Between(-5, 2));
  }
  Result out(Type::kF32, g.size()), dx(Type::kF32, x.size());
  const float padding = random.OneIn(2) ? -INFINITY : 0;
  std::vector<double> routed(x.size());
  for (int64_t i = 0; i < g.size(); ++i) {
    g.Set(i, random.Between(1, 9));
    double largest = -INFINITY, held = NAN;
    int64_t chosen = -1;
    for (int64_t tap = 0; tap < Count(windows, &WindowAxis::taps); ++tap) {
      const int64_t pixel = PixelRead(windows, i / channels, tap);
      const int64_t at = pixel < 0 ? -1 : pixel * channels + i % channels;
      const double value = at < 0 ? padding : x[at], rival = at < 0 ? -INFINITY : value;
      if (value > largest || std::isnan(value)) largest = value;
      if (!(held >= rival)) held = rival, chosen = at;
    }
    out.Expect(i, {largest});
    if (chosen >= 0) routed[chosen] += g[i];
  }
  for (int64_t i = 0; i < x.size(); ++i) dx.Expect(i, {routed[i]});
  Windows p = windows;
  p.x = x.data<float>();
  checker.Check(MaxPool{p, padding, out.array.data<float>()}, {&out});
  checker.Check(MaxPoolGradient{p, g.data<float>(), dx.array.data<float>()}, {&dx});
}

}  // namespace

void SweepConvolutions(Checker& checker) {
  for (int i = 0; i < 100; ++i) {
    const int64_t channels = 1 + i * 7 % 40, columns = 1 + i * 37 % 100;
    CheckConvolution(checker, RandomWindows(i, channels, columns, true));
    CheckConvolution(checker, RandomWindows(i, 1, 1, true));
    CheckWeightGradient(checker, RandomWindows(i, channels, columns, false));
    CheckWeightGradient(checker, RandomWindows(i, 1, 1, false));
    CheckMaxPool(checker, RandomWindows(i, 1, 1, false));
    const bool has_blocks = i % 3;
    CheckQuantizedConvolution(
        checker,
        RandomWindows(i, has_blocks ? 32 + i % 2 * 32 : channels, i % 5 ? columns : 16, has_blocks),
        i % 3 == 2);
  }
  // Several boxes, strips, chunks and slices, and the 3 x 3 layers that take Winograd's method.
  for (const Windows& layer :
       {Layer(1, 8, 3, 32, 32), Layer(3, 7, 3, 80, 33), Layer(1, 21, 3, 32, 70),
        Layer(1, 8, 3, 160, 40), Layer(2, 24, 1, 128, 20), Layer(1, 3, 1, 640, 150),
        Layer(1, 40, 3, 3, 16), Layer(2, 30, 3, 1, 1, 80), Layer(1, 18, 17, 1, 1, 16)}) {
    for (int variant = 0; variant < 3; ++variant) CheckConvolution(checker, layer);
    CheckWeightGradient(checker, layer);
    if (layer.channels == 1) CheckMaxPool(checker, layer);
    if (layer.channels % 32) continue;
    for (const bool rounds : {false, true}) CheckQuantizedConvolution(checker, layer, rounds);
  }
  CheckConvolution(checker, Layer(1, 8, 3, 32, 32), true);
}

}  // namespace bfc::tests
