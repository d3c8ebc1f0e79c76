#include "tests/arrays.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace bfc::tests {
namespace {

// In the order of `Type`.
constexpr struct {
  const char* name;
  int bytes;
} kTypes[] = {{"f32", 4}, {"f64", 8}, {"bf16", 2}, {"f16", 2}, {"i8", 1}, {"i32", 4}, {"u8", 1}};

int64_t Bits(double value) {
  int64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

double PowerOfTwo(int64_t exponent) {
  const int64_t bits = (exponent + 1023) << 52;
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A 16-bit float format.
struct Half {
  int fraction_bits, bias;

  explicit Half(Type type)
      : fraction_bits(type == Type::kBF16 ? 7 : 10), bias(type == Type::kBF16 ? 127 : 15) {}

  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  uint16_t Encode(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return 0x7fff;
    const int exponent = std::max<int>((Bits(value) >> 52 & 0x7ff) - 1023, 1 - bias);
    if (exponent > bias) return sign | infinity();
    // Counting in units of the last place, a carry runs on into the exponent as it should.
    const double units = std::abs(value) * PowerOfTwo(fraction_bits - exponent);
    const int rounded = static_cast<int>((units + 0x1p52) - 0x1p52);
    return sign | (((exponent + bias - 1) << fraction_bits) + rounded);
  }

  double Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff, field = std::max(magnitude >> fraction_bits, 1);
    if (magnitude > infinity()) return NAN;
    const int units = magnitude - ((field - 1) << fraction_bits);
    const double size =
        magnitude == infinity() ? INFINITY : units * PowerOfTwo(field - bias - fraction_bits);
    return std::copysign(size, 0x7fff - bits);
  }
};

bool IsHalf(Type type) { return type == Type::kBF16 || type == Type::kF16; }

}  // namespace

const char* Name(Type type) { return kTypes[static_cast<int>(type)].name; }
Type Wide(Type type) { return type == Type::kF64 ? Type::kF64 : Type::kF32; }
double Epsilon(Type type) { return type == Type::kF64 ? 0x1p-53 : 0x1p-24; }
double Decode(uint16_t bits, Type type) { return Half(type).Decode(bits); }

double Round(double value, Type type) {
  if (IsHalf(type)) return Decode(Half(type).Encode(value), type);
  return type == Type::kF32 ? static_cast<float>(value) : value;
}

Array::Array(Type type, int64_t size) : type_(type), size_(size), data_(new char[bytes()]()) {}

Array::Array(Type type, const std::vector<double>& values) : Array(type, values.size()) {
  for (int64_t i = 0; i < size_; ++i) Set(i, values[i]);
}

Array::Array(Type type, int64_t size, Random& random, double limit) : Array(type, size) {
  if (type == Type::kI8 || type == Type::kU8 || type == Type::kI32) {
    std::generate_n(data(), bytes(), [&] { return random.Bits(); });
  } else {
    for (int64_t i = 0; i < size; ++i) Set(i, limit * random.Uniform());
  }
}

size_t Array::bytes() const { return size_ * kTypes[static_cast<int>(type_)].bytes; }

double Array::operator[](int64_t i) const {
  switch (type_) {
    case Type::kF32:
      return data<float>()[i];
    case Type::kF64:
      return data<double>()[i];
    case Type::kI8:
      return data<int8_t>()[i];
    case Type::kU8:
      return data<uint8_t>()[i];
    case Type::kI32:
      return data<int32_t>()[i];
    case Type::kBF16:
    case Type::kF16:
      return Decode(data<uint16_t>()[i], type_);
  }
  __builtin_trap();
}

void Array::Set(int64_t i, double value) {
  switch (type_) {
    case Type::kF32:
      data<float>()[i] = value;
      break;
    case Type::kF64:
      data<double>()[i] = value;
      break;
    case Type::kI8:
      data<int8_t>()[i] = value;
      break;
    case Type::kU8:
      data<uint8_t>()[i] = value;
      break;
    case Type::kI32:
      data<int32_t>()[i] = value;
      break;
    case Type::kBF16:
    case Type::kF16:
      data<uint16_t>()[i] = Half(type_).Encode(value);
  }
}

Estimate Activate(Estimate z, Activation activation, Type wide) {
  const double v = z.value;
  if (activation == Activation::kNone || std::isnan(v)) return z;
  if (activation == Activation::kRelu) return {std::max(v, 0.0), z.error};
  if (activation == Activation::kRelu6) return {std::clamp(v, 0.0, 6.0), z.error};
  // gelu's (1 + tanh u) / 2, written as the sigmoid of 2u so that it does not cancel below zero.
  const double exponent =
      activation == Activation::kSilu ? -v : -2 * std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v);
  const double value = v / (1 + std::exp(exponent));
  // Neither is steeper than 1.13. An error in a large exponent is a relative error in the result,
  // and a sigmoid that is about to underflow may be taken as zero.
  const double roundings = 8 + 8 * std::clamp(exponent, 0.0, 1000.0);
  const double underflow = exponent > (wide == Type::kF64 ? 700 : 80) ? std::abs(value) : 0;
  return {value, 1.13 * z.error + roundings * Epsilon(wide) * std::abs(value) + underflow};
}

void Result::Expect(int64_t i, Estimate estimate) {
  const double error = std::isfinite(estimate.value) ? estimate.error : 0;
  ranges[i] = {Round(estimate.value - error, array.type()),
               Round(estimate.value + error, array.type())};
}

int64_t Result::FirstWrong() const {
  for (int64_t i = 0; i < array.size(); ++i) {
    const double got = array[i];
    const auto [low, high] = ranges[i];
    if (std::isnan(low) ? !std::isnan(got) : !(low <= got && got <= high)) return i;
  }
  return -1;
}

}  // namespace bfc::tests
