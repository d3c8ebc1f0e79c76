// Particular values rather than shapes: the 16-bit conversions, and the activations' accuracy.

#include <cstring>
#include <numeric>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

constexpr int kHalfValues = 1 << 16;

// Expects activation(values), from bias_add and from both layouts of a product of depth 1.
void CheckEach(Checker& checker, const Array& values, Type out_type,
               Activation activation = Activation::kNone) {
  if (!checker.Begin(values.size())) return;
  const int64_t size = values.size();
  const Type wide = Wide(out_type);
  Result out(out_type, size);
  for (int64_t i = 0; i < size; ++i) out.Expect(i, Activate({values[i]}, activation, wide));

  // bias_add reads a narrow x into a wide result, and rounds a wide bias into a narrow one.
  const bool as_bias = values.type() == wide;
  const Array zeros(out_type, size);
  if (Wide(values.type()) == wide) {
    const ChannelView view = {1, 1, size, 1};
    const Array &x = as_bias ? zeros : values, &bias = as_bias ? values : zeros;
    checker.Check(Channelwise{view, x.input(), {}, bias.data(), activation, out.array.output()},
                  {&out});
  }

  const Array one(wide, std::vector<double>{1});
  DenseProduct p;
  p.rows = p.depth = 1, p.columns = size, p.activation = activation;
  p.x = one.input(), p.w = values.input(), p.out = out.array.output();
  for (bool transpose_w : {false, true}) {
    p.transpose_w = transpose_w;
    checker.Check(p, {&out});
  }
}

Array AllValues(Type half) {
  Array values(half, kHalfValues);
  std::iota(values.data<uint16_t>(), values.data<uint16_t>() + kHalfValues, 0);
  return values;
}

// As float32: each finite value of a 16-bit type, the tie above it, and that tie's neighbours.
Array AroundTies(Type half) {
  std::vector<double> values = {NAN, NAN, INFINITY, -INFINITY, 0x1.fffffep127, 0x1p-149};
  double step = 0;
  for (uint16_t bits = 0; std::isfinite(Decode(bits, half)); ++bits) {
    const double value = Decode(bits, half), next = Decode(bits + 1, half);
    if (std::isfinite(next)) step = next - value;
    const float tie = value + step / 2;
    values.insert(values.end(), {value, -value, tie, -tie});
    // Signs take turns in pairs, so that both meet even and odd values.
    const float sign = bits & 2 ? -1 : 1;
    values.insert(values.end(),
                  {sign * std::nextafter(tie, 0.0f), sign * std::nextafter(tie, INFINITY)});
  }
  Array array(Type::kF32, values);
  // Careless rounding turns these two NaNs into infinity and zero.
  const uint32_t nans[] = {0x7f800001, 0xffffffff};
  std::memcpy(array.data(), nans, sizeof nans);
  return array;
}

Array ActivationInputs(Type wide) {
  std::vector<double> values = {0, 6, NAN, INFINITY, -INFINITY};
  for (double z = -100; z < 100; z += std::abs(z) < 12 ? 0.0037 : 0.11) values.push_back(z);
  for (double z = 1e-30; z < 1e38; z *= 1.7) values.insert(values.end(), {z, -z});
  return Array(wide, values);
}

}  // namespace

void SweepValues(Checker& checker) {
  for (Type half : {Type::kBF16, Type::kF16}) {
    for (Type wide : {Type::kF32, Type::kF64}) CheckEach(checker, AllValues(half), wide);
    CheckEach(checker, AroundTies(half), half);
  }
  for (Type wide : {Type::kF32, Type::kF64}) {
    for (Activation activation :
         {Activation::kRelu, Activation::kRelu6, Activation::kGelu, Activation::kSilu}) {
      CheckEach(checker, ActivationInputs(wide), wide, activation);
    }
  }
}

}  // namespace bfc::tests
