// The ways to multiply. An engine holds one lane's sums for a Layout, and has
//   X                                   a stage's rows of x, in shared memory
//   Fetch(p, offset, count)             starts to load up to 8 values of x
//   Stage(p, fetched, x, row, k)        puts them in X
//   Add(p, layout, x, column, k, rows)  adds one patch to the sums
//   Collect(rows, put)                  calls put(row, c, sum) once for each of the warp's sums

#pragma once

#include "cuda/layouts.h"

namespace bfc::cuda {

// Eight values of x as they lie in memory: the type is looked at again only when they are needed.
struct FloatX {
  using Fetched = Vector<uint32_t, 8>;

  static BFC_DEVICE Fetched Fetch(const Product& p, int64_t offset, int count) {
    if (p.x.type == Type::kF32)
      return LoadSome<8>(static_cast<const uint32_t*>(p.x.data) + offset, count);
    const auto half = LoadSome<8>(static_cast<const uint16_t*>(p.x.data) + offset, count);
    return {{half.words[0], half.words[1], half.words[2], half.words[3]}};
  }

  template <class T>
  static BFC_DEVICE Vector<float, 8> WidenHalves(const Fetched& x) {
    const Vector<T, 8> narrow = {{x.words[0], x.words[1], x.words[2], x.words[3]}};
    Vector<float, 8> wide;
    BFC_UNROLL for (int i = 0; i < 8; ++i) wide.words[i] = narrow[i];
    return wide;
  }

  static BFC_DEVICE Vector<float, 8> Widen(const Product& p, const Fetched& x) {
    if (p.x.type == Type::kBF16) return WidenHalves<BF16>(x);
    if (p.x.type == Type::kF16) return WidenHalves<F16>(x);
    Vector<float, 8> wide;
    BFC_UNROLL for (int i = 0; i < 8; ++i) wide.words[i] = __uint_as_float(x.words[i]);
    return wide;
  }
};

struct DoubleX {
  using Fetched = Vector<double, 8>;

  static BFC_DEVICE Fetched Fetch(const Product& p, int64_t offset, int count) {
    Fetched x;
    BFC_UNROLL for (int i = 0; i < 8; ++i) x.words[i] =
        i < count ? Element<double>(p.x, offset + i) : 0;
    return x;
  }

  static BFC_DEVICE Fetched Widen(const Product&, const Fetched& x) { return x; }
};

// Replaces the block that four adjacent lanes hold by its int8 codes, and returns their step.
// Takes the same steps as `round_activations` in Python, so that both round every value alike.
BFC_DEVICE float RoundBlock(Vector<float, 8>& x) {
  // Compared as integers, NaN is larger than infinity, and so is never lost.
  uint32_t bits = 0;
  BFC_UNROLL for (float value : x.words) bits = max(bits, __float_as_uint(value) & 0x7fffffff);
  bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 1));
  bits = max(bits, __shfl_xor_sync(kAllLanes, bits, 2));
  const bool finite = bits < 0x7f800000;
  const float largest = __uint_as_float(bits), inverse = largest > 1e-36f ? 127 / largest : 0;
  BFC_UNROLL for (float& value : x.words) value = finite ? rintf(value * inverse) : 0;
  return finite ? largest * static_cast<float>(1.0 / 127) : __uint_as_float(0x7fc00000);
}

// Sums for 16 rows would spill. Two blocks take them, and the second finds the weights in L2.
constexpr int kLaneRows = 8;

// For engines in which each lane sums its own run.
template <class T, int kRows>
struct LaneSums {
  using Sum = T;
  T sums[kRows][4] = {};

  template <class Put>
  BFC_DEVICE void Collect(int rows, Put put) const {
    // The four lanes of a column set trade sums until each holds one column's total.
    const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
    const auto trade = [](bool second, T a, T b, int lanes) {
      return (second ? b : a) + __shfl_xor_sync(kAllLanes, second ? a : b, lanes);
    };
    BFC_UNROLL for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
      const T low = trade(odd, sums[row][0], sums[row][1], 1);
      const T high = trade(odd, sums[row][2], sums[row][3], 1);
      put(row, threadIdx.x % 4, trade(upper, low, high, 2));
    }
  }
};

// Fused multiply-adds in float32 or float64.
template <class L, class T = float>
struct Scalar : LaneSums<T, L::kRows>, std::conditional_t<sizeof(T) == 4, FloatX, DoubleX> {
  using Layout = L;
  struct X {
    alignas(16) T values[L::kRows][L::kDepth];
  };

  template <class Fetched>
  static BFC_DEVICE void Stage(const Product& p, const Fetched& fetched, X& x, int row, int k) {
    At<Vector<T, 8>>(&x.values[row][k]) = Scalar::Widen(p, fetched);
  }

  template <class Problem>
  BFC_DEVICE void Add(const Problem& p, const L& layout, const X& x, int column, int k, int rows) {
    T w[4][L::kRun];
    layout.Read(p, column, k, w);
    Vector<float, 4> scales = {};
    if constexpr (L::kScaled) scales = layout.Scales(column, k);
    BFC_UNROLL for (int row = 0; row < L::kRows; ++row) {
      if (row > 0 && row >= rows) break;
      const auto run = At<Vector<T, L::kRun>>(&x.values[row][k]);
      BFC_UNROLL for (int c = 0; c < 4; ++c) {
        T& total = this->sums[row][c];
        T sum = L::kScaled ? 0 : total;
        BFC_UNROLL for (int j = 0; j < L::kRun; ++j) sum = fma(run[j], w[c][j], sum);
        total = L::kScaled ? fma(sum, T{scales[c]}, total) : sum;
      }
    }
  }
};

// Tensor cores. Their TF32 operands hold bfloat16, float16 and every code exactly, so one kernel
// serves any mix of those. With 4 bits, converting the codes would then take longer than reading
// them, so kPairs, which needs bfloat16 x, converts two at a time.
// Tensor cores truncate as they add, so they sum only one patch.
template <class L, bool kPairs = false>
struct Tensor : FloatX {
  static_assert((L::kRows == 16 || L::kRows == 1) && L::kRun == 8);
  static constexpr int kPerWord = kPairs ? 2 : 1, kWords = 8 / kPerWord;
  static constexpr int kHalves = CeilDiv(L::kRows, 8);
  static constexpr bool kRounds = L::kScaled && !kPairs;  // whether it serves quantize_x
  using Layout = L;
  using Sum = float;
  using Run = Vector<uint32_t, kWords>;
  struct X {
    // Padded, to put adjacent rows in other banks.
    alignas(16) uint32_t words[L::kRows][L::kDepth / kPerWord + (kPairs ? 16 : 4)];
    alignas(8) float steps[L::kDepth / kBlock][L::kRows];
  };
  float sums[kHalves][4][2] = {};  // [half][c][i], for row 8 half + 2 t + i

  template <class Problem>
  static BFC_DEVICE void Stage(const Problem& p, const Fetched& fetched, X& x, int row, int k) {
    Run run;
    if constexpr (kPairs) {
      BFC_UNROLL for (int j = 0; j < 4; ++j) {  // in the order of ReadPairs
        run.words[j] = __byte_perm(fetched.words[j % 2 * 2], fetched.words[j % 2 * 2 + 1],
                                   j < 2 ? 0x5410 : 0x7632);
      }
    } else {
      Vector<float, 8> values = Widen(p, fetched);
      if constexpr (kRounds) {
        const float step = p.quantize_x ? RoundBlock(values) : 1;
        if (k % kBlock == 0) x.steps[k / kBlock][row] = step;
      }
      BFC_UNROLL for (int j = 0; j < 8; ++j) run.words[j] = __float_as_uint(values[j]);
    }
    At<Run>(&x.words[row][k / kPerWord]) = run;
  }

  template <class Problem>
  static BFC_DEVICE void Read(const Problem& p, const L& layout, int column, int k,
                              uint32_t (&w)[4][kWords]) {
    if constexpr (kPairs) {
      layout.ReadPairs(p, column, k, w);
    } else {
      float values[4][8];
      layout.Read(p, column, k, values);
      BFC_UNROLL for (int i = 0; i < 32; ++i) w[i / 8][i % 8] =
          __float_as_uint(values[i / 8][i % 8]);
    }
  }

  // The weights are the left operand. A sum may take its terms in any order, so each lane's run
  // supplies whichever places of depth the instruction assigns to that lane.
  template <class Problem>
  BFC_DEVICE void Add(const Problem& p, const L& layout, const X& x, int column, int k, int rows) {
    uint32_t w[4][kWords];
    Read(p, layout, column, k, w);
    BFC_UNROLL for (int half = 0; half < kHalves; ++half) {
      if (half > 0 && rows <= 8) break;
      const Run run = At<Run>(&x.words[(8 * half + threadIdx.x % 32 / 4) % L::kRows][k / kPerWord]);
      float patch[2][4] = {};
      BFC_UNROLL for (int j = 0; j < kWords; j += 2) {
        BFC_UNROLL for (int c = 0; c < 4; c += 2) {
          MultiplyTiles<kPairs>({w[c][j], w[c + 1][j], w[c][j + 1], w[c + 1][j + 1]},
                                {run.words[j], run.words[j + 1]}, patch[c / 2]);
        }
      }
      Vector<float, 4> scales = {{1, 1, 1, 1}};
      Vector<float, 2> steps = {{1, 1}};
      if constexpr (L::kScaled) scales = layout.Scales(column, k);
      if constexpr (kRounds) {
        steps = At<Vector<float, 2>>(&x.steps[k / kBlock][8 * half + threadIdx.x % 4 * 2]);
      }
      BFC_UNROLL for (int c = 0; c < 4; ++c) {
        BFC_UNROLL for (int i = 0; i < 2; ++i) {
          sums[half][c][i] =
              fma(patch[c / 2][c % 2 * 2 + i] * steps[i], scales[c], sums[half][c][i]);
        }
      }
    }
  }

  template <class Put>
  BFC_DEVICE void Collect(int, Put put) const {
    BFC_UNROLL for (int i = 0; i < Min(L::kRows, 4); ++i) {
      const int row = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      BFC_UNROLL for (int c = 0; c < 4; ++c) {
        if (row < L::kRows) put(row, c, sums[i / 2][c][i % 2]);
      }
    }
  }
};

BFC_DEVICE int32_t Dot(const Vector<int8_t, 8>& x, const uint32_t (&w)[2], int32_t sum) {
  BFC_UNROLL for (int i = 0; i < 2; ++i) {
    sum = __dp4a(static_cast<int>(x.words[i]), static_cast<int>(w[i]), sum);
  }
  return sum;
}

// Exact products of int8 with int8, four to an instruction.
template <class L>
struct Integer : LaneSums<int32_t, L::kRows> {
  using Layout = L;
  using Fetched = Vector<int8_t, 8>;
  struct X {
    Fetched runs[L::kRows][L::kDepth / 8];
  };

  static BFC_DEVICE Fetched Fetch(const Product& p, int64_t offset, int count) {
    return LoadSome<8>(static_cast<const int8_t*>(p.x.data) + offset, count);
  }

  static BFC_DEVICE void Stage(const Product&, const Fetched& fetched, X& x, int row, int k) {
    x.runs[row][k / 8] = fetched;
  }

  BFC_DEVICE void Add(const Product&, const L& layout, const X& x, int column, int k, int rows) {
    uint32_t w[4][2];
    layout.ReadBytes(column, k, w);
    BFC_UNROLL for (int row = 0; row < L::kRows; ++row) {
      if (row > 0 && row >= rows) break;
      const Fetched run = x.runs[row][k / 8];
      BFC_UNROLL for (int c = 0; c < 4; ++c) this->sums[row][c] =
          Dot(run, w[c], this->sums[row][c]);
    }
  }
};

// One row, rounded to int8, times quantized weights, whose codes so need no conversion.
template <class L>
struct RoundedRow : LaneSums<float, 1>, FloatX {
  using Layout = L;
  struct alignas(16) Run {
    Vector<int8_t, 8> codes;
    float step, sum;
  };
  struct X {
    Run runs[L::kDepth / 8];
  };

  static BFC_DEVICE void Stage(const Product& p, const Fetched& fetched, X& x, int, int k) {
    Vector<float, 8> values = Widen(p, fetched);
    Run run = {{}, RoundBlock(values), 0};
    BFC_UNROLL for (int i = 0; i < 8; ++i) {
      run.codes.Set(i, static_cast<int>(values[i]));
      run.sum += values[i];
    }
    x.runs[k / 8] = run;
  }

  BFC_DEVICE void Add(const QuantizedProduct& p, const L& layout, const X& x, int column, int k,
                      int) {
    uint32_t w[4][2];
    layout.ReadBytes(column, k, w);
    const Run run = x.runs[k / 8];
    const auto scales = layout.Scales(column, k);
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      float sum = Dot(run.codes, w[c], 0) * (1.0f / L::kByteFactor);
      if (p.zero_point) sum = fma(-run.sum, layout.tile.ZeroPoints(column, k)[c], sum);
      sums[0][c] = fma(sum * run.step, scales[c], sums[0][c]);
    }
  }
};

}  // namespace bfc::cuda
