// Exact products of 8-bit integers, and the rescaling that follows.
//
// The kernels multiply int8 by int8. Flipping the top bit of a uint8 value subtracts 128, so it is
// read as int8 with a zero point that is 128 lower. The zero points then come out of the sum:
//
//   sum (x - zx) (w - zw) = sum x w  -  zx sum w  -  zw sum (x - zx)
//
// The sums of the weights come from a row of ones that is multiplied along with x, so the weights
// are still read only once. All of this may wrap around, on the way to a total that fits int32.

#include "cpu/kernels/dense_kernels.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr uint32_t kTopBits = 0x80808080;

// What reading this type as int8 takes from each value, and from its zero point.
uint32_t Shift(Type type) { return type == Type::kU8 ? 128 : 0; }

// Calls `use(k, lanes, bytes)` for each vector of a run of x, shifted into the range of the type
// `as`. Spare lanes hold zeros.
template <class Use>
BFC_INLINE void ForBytes(Input x, Type as, int64_t offset, int64_t count, Use use) {
  const int8_t* values = static_cast<const int8_t*>(x.data) + offset;
  int8_t flips[kVectorBytes];
  StoreBits(flips, U32{} + (x.type == as ? 0 : kTopBits));
  ForVectors<int8_t>(count, [&](int64_t k, auto lanes) {
    use(k, lanes, lanes.template Get<int8_t>(values + k) ^ lanes.template Get<int8_t>(flips));
  });
}

// Whether IntMadd is one instruction for unsigned by signed bytes, as VNNI's is. IntWeights then
// flips every int8 weight to make it the unsigned side. If the sums of the weights are at hand, x
// can be that side instead, and the flips that this saves pay for much of the row of ones.
constexpr bool kCanSwapSides = kParts<IntKind> == 1 && kUnsignedOffset != 0;

// IntKind, for weights that are stored as kW, and for x that is prepared as kX.
template <Type kX, Type kW>
struct ByteKind : IntKind {
  static constexpr bool kSwapped = kX == Type::kU8;
  static constexpr uint32_t kFlips = kW == Type::kU8 ? kTopBits : 0;

  // The row of ones stands ahead of x, so its offsets are negative.
  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, void* to) {
    if (offset < 0) return void(__builtin_memset(to, 1, count));
    if (x.type == kX) return IntKind::Prepare(x, offset, count, to);
    ForBytes(x, kX, offset, count, [to](int64_t k, auto lanes, Vector<int8_t> bytes) {
      lanes.Put(static_cast<int8_t*>(to) + k, bytes);
    });
  }
  template <class Parts>
  static BFC_INLINE V MultiplyAdd(V w, Parts x, V sums) {
    if constexpr (kSwapped) {
      return IntMadd(x, ToIntX(w), sums);
    } else {
      return IntMadd(w, x, sums);
    }
  }
#if defined(BFC_X_FLIPS_WEIGHTS)
  // Every multiplication flips bits of the weights anyway, so their top bits go along for free.
  static BFC_INLINE X ToX(V words) {
    const X x = ToIntX(words);
    return {x.first ^ kFlips, x.second};
  }
  static BFC_INLINE V AsWeights(V words) { return IntWeights(words); }
#else
  static BFC_INLINE V AsWeights(V words) { return kSwapped ? words : IntWeights(words ^ kFlips); }
#endif
  static BFC_INLINE V AlongDepth(const int8_t* p) { return AsWeights(LoadBits<V>(p)); }
  template <bool kInOrder>
  static BFC_INLINE void AcrossRows(const int8_t* p, int64_t stride, V* to) {
    V rows[kDepth];
    BFC_UNROLL for (int i = 0; i < kDepth; ++i) rows[i] = AlongDepth(p + i * stride);
    InterleaveBytes<kInOrder>(rows);
    BFC_UNROLL for (int i = 0; i < kDepth; ++i) to[i] = rows[i];
  }
};

bool SwapsSides(const Product& p, bool has_ones) {
  return kCanSwapSides && has_ones && p.w.type == Type::kI8;
}

// A problem with zero points while one of its blocks is being finished.
struct Finishing : ZeroPointProduct {
  int64_t first_row, first_column;  // of that block
  uint32_t* weight_sums;            // for each of its columns, or null if nothing needs them
};

// What one row's sums must lose: `excess + x_zero * (sum of w) + x_sum * (w's zero point)`.
struct RowTerms {
  uint32_t excess = 0, x_zero = 0, x_sum = 0;
};

// `row` counts the rows of all of x.
BFC_INLINE RowTerms TermsOf(const Int8Product& p, int64_t row) {
  return {Excess(static_cast<const int8_t*>(p.x.data) + row * p.depth, p.depth)};
}

BFC_INLINE RowTerms TermsOf(const Finishing& p, int64_t row) {
  const uint32_t zero = (p.x_zero_point ? p.x_zero_point[row] : 0) - Shift(p.x.type);
  const bool swapped = SwapsSides(p, p.weight_sums);
  U32 by_zeros = {}, by_ones = {};
  if (!swapped || p.w_zero_point) {
    ForBytes(p.x, Type::kI8, row * p.depth, p.depth, [&](int64_t, auto, Vector<int8_t> bytes) {
      const IntX x = ToIntX(U32(bytes));
      by_zeros = IntMadd(IntWeights(U32{}), x, by_zeros);
      by_ones = IntMadd(IntWeights(U32{} + 0x01010101), x, by_ones);
    });
  }
  const uint32_t x_sum = SumLanes(by_ones - by_zeros) - zero * uint32_t(p.depth);
  // With the sides swapped, the weights have no excess, and x was multiplied as uint8.
  return swapped ? RowTerms{0, zero + 128, x_sum} : RowTerms{SumLanes(by_zeros), zero, x_sum};
}

// Keeps the sums of the row of ones, less their excess, for the rows that follow it.
void KeepWeightSums(const Finishing& p, const Block& block, const uint32_t* totals) {
  const uint32_t excess_of_one = IntMadd(IntWeights(U32{}), ToIntX(U32{} + 1), U32{})[0];
  const uint32_t excess = SwapsSides(p, true) ? 0 : excess_of_one * p.depth;
  uint32_t* const to = p.weight_sums + (block.column - p.first_column);
  for (int64_t i = 0; i < block.columns; i += kLanes<uint32_t>) {
    Store(to + i, Load<uint32_t>(totals + i) - excess);
  }
}

I32 AddSaturating(I32 a, I32 b) {
  const I32 wrapped = I32(U32(a) + U32(b));
  return ((a ^ wrapped) & (b ^ wrapped)) < 0 ? (a >> 31) ^ INT32_MAX : wrapped;
}

// Rounds `v`, adds `zero`, and clamps the sum between `low` and `high`.
BFC_INLINE Bytes RoundToBytes(F32 v, Rounding rounding, I32 zero, int32_t low, int32_t high) {
  zero = zero < low ? Splat(low) : zero > high ? Splat(high) : zero;
  const F32 least = __builtin_convertvector(low - zero, F32);
  const F32 most = __builtin_convertvector(high - zero, F32);
  v = v < least ? least : v > most ? most : v == v ? v : F32{};  // As in XLA, NaN becomes 0.
  if (rounding == Rounding::kHalfEven) v = RoundToEven(v);
  I32 whole = __builtin_convertvector(v, I32);
  if (rounding == Rounding::kHalfAway) {
    const F32 rest = v - __builtin_convertvector(whole, F32);
    whole += (rest <= -0.5f) - (rest >= 0.5f);  // true is -1
  }
  return LowBytes(U32(whole + zero));
}

// The build turns off contraction, so the multiplication and the addition each round.
template <bool kZeroPoints>
void Finish(const Product& product, const Block& block, Sums sums) {
  // A copy, so that the compiler knows that storing a result changes none of its fields.
  const auto p =
      static_cast<const std::conditional_t<kZeroPoints, Finishing, ZeroPointProduct>&>(product);
  const auto* int_bias =
      p.bias.type == Type::kI32 ? static_cast<const int32_t*>(p.bias.data) : nullptr;
  const auto* float_bias = int_bias ? nullptr : static_cast<const float*>(p.bias.data);
  const int32_t low = p.out.type == Type::kU8 ? 0 : p.out_zero_point ? -128 : -127;
  const int32_t high = p.out.type == Type::kU8 ? 255 : 127;
  for (int64_t row = 0; row < block.rows; ++row) {
    const uint32_t* totals = RowsOf<uint32_t>(sums)[row];
    if constexpr (kZeroPoints) {
      if (block.row + row < p.first_row) {
        KeepWeightSums(p, block, totals);
        continue;
      }
    }
    const RowTerms terms = TermsOf(p, block.group % p.x_groups * p.rows + block.row + row);
    const int64_t offset = OutOffset(p, block) + row * p.columns;
    ForVectors<float>(block.columns, [&](int64_t i, auto lanes) {
      const int64_t column = block.column + i;
      const auto put = [&](auto* out, auto v) { lanes.Put(out + offset + i, v); };
      const auto optional = [&](const int32_t* values, int64_t at) {
        return kZeroPoints && values ? lanes.template Get<int32_t>(values + at) : I32{};
      };
      U32 exact = Load<uint32_t>(totals + i) - terms.excess;
      if constexpr (kZeroPoints) {
        if (p.weight_sums) {
          exact -= terms.x_zero * Load<uint32_t>(p.weight_sums + (column - p.first_column));
        }
        const I32 w_zero = optional(p.w_zero_point, block.group * p.columns + column);
        exact -= terms.x_sum * (U32(w_zero) - Shift(p.w.type));
      }
      I32 total = I32(exact);
      if (int_bias) total = AddSaturating(total, lanes.template Get<int32_t>(int_bias + column));
      if (p.out.type == Type::kI32) {
        return put(static_cast<int32_t*>(p.out.data),
                   p.activation == Activation::kRelu ? total & (total > 0) : total);
      }
      F32 v = __builtin_convertvector(total, F32) * lanes.template Get<float>(p.scale + column);
      if (float_bias) v += lanes.template Get<float>(float_bias + column);
      v = Activate<float>(v, p.activation);
      switch (p.out.type) {
        case Type::kI8:
        case Type::kU8:
          return put(static_cast<int8_t*>(p.out.data),
                     RoundToBytes(v, p.rounding, optional(p.out_zero_point, column), low, high));
        case Type::kBF16:
          return put(static_cast<BF16*>(p.out.data), v);
        case Type::kF16:
          return put(static_cast<F16*>(p.out.data), v);
        case Type::kF32:
          return put(static_cast<float*>(p.out.data), v);
        case Type::kF64:
        case Type::kI32:
          Refused();
      }
    });
  }
}

// The dense kernel for blocks that have kOnes rows of ones, 0 or 1, ahead of their rows of x.
template <int kOnes>
struct WithZeroPoints {
  static ProductKernel Choose(const Product& p, int64_t rows) {
    ProductKernel kernel = Dense(p, rows);
    kernel.extra_rows = kOnes;
    kernel.prepare = Prepare, kernel.accumulate = Accumulate, kernel.finish = FinishBlock;
    return kernel;
  }

  // Its steps differ by `rows` only if the product is one block, so `p.rows` finds the same ones.
  static ProductKernel Dense(Product p, int64_t rows) {
    // Only the dot kernel has a hard limit on its rows. The others' limits mark where the next
    // kernel is about as fast, and the row of ones should not tip a round number over those.
    if (p.rows <= kIntTiles.dot.rows) p.rows += kOnes;
    rows += kOnes;
    if (SwapsSides(p, kOnes)) {
      constexpr Type kX = kCanSwapSides ? Type::kU8 : Type::kI8;
      return DenseKernel<ByteKind<kX, Type::kI8>, int8_t, Finish<true>>(p, rows);
    }
    return p.w.type == Type::kU8
               ? DenseKernel<ByteKind<Type::kI8, Type::kU8>, int8_t, Finish<true>>(p, rows)
               : DenseKernel<ByteKind<Type::kI8, Type::kI8>, int8_t, Finish<true>>(p, rows);
  }

  static Block Taller(Block block) {
    block.row -= kOnes, block.rows += kOnes;
    return block;
  }

  static void Prepare(const Product& p, const Block& block, void* x) {
    // With an x that starts at this block's first row, only the ones have negative offsets.
    Product part = p;
    part.x.data = static_cast<const int8_t*>(p.x.data) + XOffset(p, block) - block.k;
    Block first = block;
    first.group = first.row = 0;
    Dense(p, p.rows).prepare(part, Taller(first), x);
  }

  static void Accumulate(const Product& p, const Block& block, const void* x, Sums sums) {
    Dense(p, p.rows).accumulate(p, Taller(block), x, sums);
  }

  static void FinishBlock(const Product& p, const Block& block, Sums sums) {
    alignas(kCacheLine) uint32_t weight_sums[kMaxBlockColumns];
    const Finishing finishing = {static_cast<const ZeroPointProduct&>(p), block.row, block.column,
                                 kOnes ? weight_sums : nullptr};
    Dense(p, p.rows).finish(finishing, Taller(block), sums);
  }
};

// Whether any row of x, read as int8, has a zero point other than 0.
bool NeedsWeightSums(const ZeroPointProduct& p) {
  if (!p.x_zero_point) return p.x.type == Type::kU8;
  uint32_t any = 0;
  for (int64_t i = 0; i < p.x_groups * p.rows; ++i) any |= p.x_zero_point[i] - Shift(p.x.type);
  return any != 0;
}

}  // namespace

ProductKernel ChooseInt8(const ZeroPointProduct& p, int64_t rows) {
  if (NeedsWeightSums(p)) return WithZeroPoints<1>::Choose(p, rows);
  const bool symmetric =
      p.x.type == Type::kI8 && p.w.type == Type::kI8 && !p.w_zero_point && !p.out_zero_point;
  return symmetric ? DenseKernel<ByteKind<Type::kI8, Type::kI8>, int8_t, Finish<false>>(p, rows)
                   : WithZeroPoints<0>::Choose(p, rows);
}

}  // namespace bfc::cpu::BFC_ISA
