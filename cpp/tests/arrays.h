// Operands and expected results for the kernel tests. Nothing here shares code with the kernels.

#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

#include "problems.h"

namespace bfc::tests {

// The standard distributions differ between libraries, and a failure must repeat everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits() {  // SplitMix64
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  int64_t Between(int64_t first, int64_t last) { return first + Bits() % (last - first + 1); }
  bool OneIn(int n) { return Bits() % n == 0; }
  double Uniform() { return static_cast<int64_t>(Bits()) * 0x1p-63; }  // from -1 to 1
  template <class T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[Bits() % options.size()];
  }

 private:
  uint64_t state_;
};

const char* Name(Type type);
// The type that sums are kept in, and the relative error of one rounding to that type.
Type Wide(Type type);
double Epsilon(Type type);
// The nearest value of a float type, ties to even. Integer types take the value as it is.
double Round(double value, Type type);
// The bfloat16 or float16 value with these bits.
double Decode(uint16_t bits, Type type);

// A heap buffer of exactly its elements' size, so that AddressSanitizer sees any access beyond.
class Array {
 public:
  Array() = default;  // an optional operand that is absent
  Array(Type type, int64_t size);
  Array(Type type, const std::vector<double>& values);
  // Floats within +-`limit`, or integers from their whole range.
  Array(Type type, int64_t size, Random& random, double limit = 1);

  double operator[](int64_t i) const;
  void Set(int64_t i, double value);  // rounds it

  Type type() const { return type_; }
  int64_t size() const { return size_; }
  size_t bytes() const;
  template <class T = char>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }
  Input input() const { return {data(), type_}; }
  Output output() const { return {data(), type_}; }

 private:
  Type type_ = Type::kF32;
  int64_t size_ = 0;
  std::unique_ptr<char[]> data_;
};

// An exact value, and how far from it a kernel may be before it rounds to the result's type.
struct Estimate {
  double value = 0, error = 0;
};

// The activation of `z`, as arithmetic in the type `wide` may compute it.
Estimate Activate(Estimate z, Activation activation, Type wide);

// An array for a kernel to write, and what each element may be.
class Result {
 public:
  struct Range {
    double low, high;  // both NaN if the element must be
  };

  Result(Type type, int64_t size) : array(type, size), ranges(size) {}

  // Allows no slack for the last rounding, so an exact estimate admits exactly one value.
  void Expect(int64_t i, Estimate estimate);
  // The first element that is out of its range, or -1.
  int64_t FirstWrong() const;

  Array array;
  std::vector<Range> ranges;
  const Array* initial = nullptr;  // what it holds before an op that works in place
};

}  // namespace bfc::tests
