// Products with integer codes that lie as a dense matrix does, and a table of scales beside them.
// That is how other libraries store quantized weights, so they are read with no conversion.

#include "cpu/kernels/outer_product.h"

namespace bfc::cpu::BFC_ISA {
namespace {

using Floats = FloatKind<float>;

// Codes are read two vectors at a time, which for 4 bits is one vector's worth of bytes.
constexpr int kPair = 2 * kLanes<float>;
constexpr int kMostDirectRows = 4;  // With more rows of x, packing the weights once is faster.
constexpr int kPiece = 2048;        // the most codes of a row whose scales are held as floats
constexpr int kBandRows = 8;        // More rows of codes might not fit in one set of L1.

// The stored rows of one group's codes, and the scales of a piece of one row.
template <int kBits>
struct Codes {
  const ScaledProduct& p;
  const int64_t width, stride;  // of a row, in codes and in bytes
  const int8_t *const first, *const end;
  const int32_t* const scale_row;
  // Flipping the top bit of an unsigned code makes a signed one, which is less by `shortfall`.
  const int32_t flip;
  const float shortfall;
  int64_t held_row = -1, held_start = 0, held_count = 0;
  alignas(kCacheLine) float scale[kPiece + kPair], zero[kPiece + kPair];

  Codes(const ScaledProduct& p, const Block& block)
      : p(p),
        width(p.transpose_w ? p.depth : p.columns),
        stride(width * kBits / 8),
        first(static_cast<const int8_t*>(p.w.data) +
              block.matrix * p.depth * p.columns * kBits / 8),
        end(static_cast<const int8_t*>(p.w.data) + p.stack * p.depth * p.columns * kBits / 8),
        scale_row(p.scale_row + block.group * (p.transpose_w ? p.columns : p.depth)),
        flip(!p.unsigned_codes ? 0
             : kBits == 8      ? -0x80
                               : -0x78),
        shortfall(p.unsigned_codes ? 1 << (kBits - 1) : 0) {}

  BFC_INLINE const int8_t* At(int64_t row, int64_t column) const {
    return first + row * stride + (column * kBits >> 3);
  }

  // Spreads `count` columns' entries of a table over `to`, which is filled to a whole pair.
  __attribute__((noinline)) void Spread(Input table, int64_t start, int64_t count,
                                        float* to) const {
    const int64_t run = width / p.scale_columns, offset = held_row * p.scale_columns;
    if (run == 1) {
      Convert(table, offset + start, count, to);
    } else {
      alignas(kCacheLine) float entries[kPiece / 2 + kPair];
      Convert(table, offset + start / run, (start + count - 1) / run - start / run + 1, entries);
      // Each run may spill into the next, which then overwrites that.
      for (int64_t i = 0, j = 0, stop = run - start % run; j < count; j = stop, stop += run, ++i) {
        for (; j < Min(stop, count); j += kLanes<float>) Store(to + j, Splat(entries[i]));
      }
    }
    Store(to + count, F32{}), Store(to + count + kLanes<float>, F32{});
  }

  // Fills `scale` and `zero` for `count` codes of a row from `start` on, unless they hold those.
  BFC_INLINE void Hold(int64_t row, int64_t start, int64_t count) {
    const int64_t wanted = Clamp(scale_row[row], 0, p.scale_rows - 1);
    if (wanted == held_row && start == held_start && count == held_count) return;
    if (!p.zero_point.data && count > held_count) {
      __builtin_memset(zero, 0, RoundUp(count, kPair) * sizeof(float));
    }
    held_row = wanted, held_start = start, held_count = count;
    Spread(p.scale, start, count, scale);
    if (p.zero_point.data) Spread(p.zero_point, start, count, zero);
  }

  // A pair of signed codes. Of 4-bit ones, `a` gets the even columns, and `b` the odd.
  static BFC_INLINE void Read(const int8_t* from, int32_t flip, F32& a, F32& b) {
    const auto bytes = [=](const int8_t* at) {
      return __builtin_convertvector(Load<float>(at), I32) ^ flip;
    };
    const I32 v = bytes(from);
    a = __builtin_convertvector(kBits == 8 ? v : I32(U32(v) << 28) >> 28, F32);
    b = __builtin_convertvector(kBits == 8 ? bytes(from + kLanes<float>) : v >> 4, F32);
  }
  static BFC_INLINE void PutInOrder(F32& a, F32& b) {
    if constexpr (kBits == 4) {
      const F32 low = Shuffle<Zip<0, kLanes<float>>>(a, b);
      b = Shuffle<Zip<1, kLanes<float>>>(a, b), a = low;
    }
  }

  // A row's last pair reads on into the next row. Only the last of all has to be copied.
  BFC_INLINE const int8_t* Readable(const int8_t* from, int8_t (&copy)[kPair]) const {
    if (__builtin_expect(end - from >= kPair, 1)) return from;
    __builtin_memset(copy, 0, kPair);
    __builtin_memcpy(copy, from, end - from);
    return copy;
  }

  // Calls `use(j, a, b)` on each pair of weights of a piece of a row. Those past `count` are zero.
  template <class Use>
  BFC_INLINE void ForWeights(int64_t row, int64_t start, int64_t count, Use use) {
    Hold(row, start, count);
    const int8_t* from = At(row, start);
    const int32_t flipped = flip;
    const float added = shortfall;
    for (int64_t j = 0; j < count; j += kPair, from += kPair * kBits / 8) {
      int8_t copy[kPair];
      F32 a, b;
      Read(Readable(from, copy), flipped, a, b);
      PutInOrder(a, b);
      const int64_t next = j + kLanes<float>;
      use(j, (a + added - Load<float>(zero + j)) * Load<float>(scale + j),
          (b + added - Load<float>(zero + next)) * Load<float>(scale + next));
    }
  }
};

// Few rows of x and [K, N] codes. A band of rows that share their scales is summed as codes, and
// the zero points and scales are applied once to its sums.
template <int kBits, int kRows>
void AccumulateBands(const Product& p, const Block& block, const void* prepared, Sums sums) {
  Codes<kBits> codes(static_cast<const ScaledProduct&>(p), block);
  const auto x = PreparedRows<Floats>(block, prepared);
  const int32_t* const scale_row = codes.scale_row + block.k;
  const int32_t flip = codes.flip;
  const float shortfall = codes.shortfall;
  for (int64_t start = 0; start < block.columns; start += kPiece) {
    const int64_t count = Min(kPiece, block.columns - start);
    for (int64_t k = 0, rows; k < block.depth; k += rows) {
      // Where a pair may pass the end of the codes, rows go singly, so that it can be copied.
      const bool is_last = codes.end - codes.At(block.k + k, 0) < kBandRows * codes.stride + kPair;
      const int64_t most = is_last ? 1 : Min(kBandRows, block.depth - k);
      for (rows = 1; rows < most && scale_row[k + rows] == scale_row[k];) ++rows;
      codes.Hold(block.k + k, block.column + start, count);
      float total[kRows] = {};
      for (int64_t i = 0; i < rows; ++i) {
        BFC_UNROLL for (int r = 0; r < kRows; ++r) total[r] += x[r][k + i];
      }
      const int64_t stride = codes.stride;
      const int8_t* band = codes.At(block.k + k, block.column + start);
      for (int64_t j = 0; j < count; j += kPair, band += kPair * kBits / 8) {
        int8_t copy[kPair];
        const int8_t* const from = codes.Readable(band, copy);
        if (j * kBits / 8 % kCacheLine == 0) {
          for (int64_t i = 0; i < rows; ++i)
            Prefetch<true>(Address(band) + (kBandRows + i) * stride);
        }
        F32 tile[kRows][2];
        Clear(tile);
        const auto add = [&](int64_t i) __attribute__((always_inline)) {
          F32 pair[2];
          codes.Read(from + i * stride, flip, pair[0], pair[1]);
          MultiplyTile<Floats>([&](int r) { return Splat(x[r][k + i]); },
                               [&](int c) { return pair[c]; }, tile);
        };
        if (rows == kBandRows) {
          BFC_UNROLL for (int i = 0; i < kBandRows; ++i) add(i);
        } else {
          _Pragma("GCC unroll 1") for (int64_t i = 0; i < rows; ++i) add(i);
        }
        BFC_UNROLL for (int r = 0; r < kRows; ++r) {
          codes.PutInOrder(tile[r][0], tile[r][1]);
          BFC_UNROLL for (int c = 0; c < 2; ++c) {
            const int64_t at = j + c * kLanes<float>;
            float* const to = RowsOf<float>(sums)[r] + start + at;
            const F32 offset = shortfall - Load<float>(codes.zero + at);
            const F32 sum = Madd(offset, Splat(total[r]), tile[r][c]);
            Store(to, Madd(sum, Load<float>(codes.scale + at), Load<float>(to)));
          }
        }
      }
    }
  }
}

// Few rows of x and [N, K] codes. Prepared x is zero beyond the depth, up to a whole pair.
template <int kBits, int kRows>
void AccumulateRowDots(const Product& p, const Block& block, const void* prepared, Sums sums) {
  Codes<kBits> codes(static_cast<const ScaledProduct&>(p), block);
  const auto x = PreparedRows<Floats>(block, prepared);
  for (int64_t n = 0; n < block.columns; ++n) {
    F32 tile[kRows][2];
    Clear(tile);
    for (int64_t k = 0; k < block.depth; k += kPiece) {
      const uintptr_t ahead = Address(codes.At(block.column + n, block.k + k)) + 2048;
      codes.ForWeights(block.column + n, block.k + k, Min(kPiece, block.depth - k),
                       [&](int64_t j, F32 a, F32 b) {
                         Prefetch(ahead + (j * kBits >> 3));
                         BFC_UNROLL for (int r = 0; r < kRows; ++r) {
                           const float* const from = x[r] + k + j;
                           tile[r][0] = Madd(a, Load<float>(from), tile[r][0]);
                           tile[r][1] = Madd(b, Load<float>(from + kLanes<float>), tile[r][1]);
                         }
                       });
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      RowsOf<float>(sums)[r][n] += SumLanes(tile[r][0] + tile[r][1]);
    }
  }
}

// Many rows of x: the weights of `PackedProduct`, in either layout.
template <int kBits>
struct ScaledWeights {
  static constexpr int kColumns = kStripColumns<Floats>, kSteps = kPackedSteps<Floats>;
  static_assert(kColumns % kPair == 0 && kSteps % kPair == 0);

  Codes<kBits>& codes;
  const Block& block;

  void Pack(Region r, Step<Floats>* packed) const {
    const int64_t k = block.k + r.k, column = block.column + r.column;
    if (codes.p.transpose_w) return PackAlongDepth(r, k, column, packed);
    if (r.columns % kColumns) {
      __builtin_memset(packed + r.columns / kColumns * r.depth, 0, r.depth * sizeof *packed);
    }
    for (int64_t step = 0; step < r.depth; ++step) {
      codes.ForWeights(k + step, column, r.columns, [=](uint64_t j, F32 a, F32 b) {
        F32* const to = packed[j / kColumns * r.depth + step] + j % kColumns / kLanes<float>;
        to[0] = a, to[1] = b;
      });
    }
  }

  // Columns beyond the last repeat it. Their sums are never stored.
  void PackAlongDepth(Region r, int64_t k, int64_t column, Step<Floats>* strip) const {
    alignas(kCacheLine) float rows[kColumns][kSteps + kLanes<float>];
    for (int64_t i = 0; i < r.columns; ++i) {
      codes.ForWeights(column + i, k, r.depth, [&](int64_t j, F32 a, F32 b) {
        Store(rows[i] + j, a), Store(rows[i] + j + kLanes<float>, b);
      });
    }
    const auto weights = [&](int i, int64_t step) {
      return Load<float>(rows[Min(i, r.columns - 1)] + step);
    };
    PackTransposed<Floats>(weights, 0, r.depth, strip);
  }

  Upcoming Lines(Region r) const {
    const int64_t k = block.k + r.k, column = block.column + r.column;
    if (codes.p.transpose_w) {
      return {Address(codes.At(column, k)), codes.stride, r.columns, r.depth * kBits / 8};
    }
    return {Address(codes.At(k, column)), codes.stride, r.depth, r.columns * kBits / 8};
  }
};

template <int kBits>
void AccumulatePacked(const Product& p, const Block& block, const void* x, Sums sums) {
  Codes<kBits> codes(static_cast<const ScaledProduct&>(p), block);
  // As for dense weights, more rows of x call for deeper regions of [K, N] codes.
  const int band = Min(block.rows <= 32 ? 32 : 64, kPackedSteps<Floats>);
  PackedProduct<Floats>(block, x, ScaledWeights<kBits>{codes, block},
                        p.transpose_w ? kPackedSteps<Floats> : band, sums);
}

template <int kBits>
ProductKernel Choose(const ScaledProduct& p) {
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(float);
  kernel.column_step = Max(kStripColumns<Floats>, 64);
  kernel.depth_step = kDepthStep;
  kernel.reach = Reach::kWide;
  kernel.prepare = PrepareRows<Floats>;
  kernel.accumulate = AccumulatePacked<kBits>;
  kernel.add = AddSums<float>;
  kernel.finish = FinishFloats<float>;
  if (p.rows > kMostDirectRows) return kernel;
  WithConstant<kMostDirectRows>(p.rows, [&](auto rows) {
    kernel.accumulate =
        p.transpose_w ? AccumulateRowDots<kBits, rows> : AccumulateBands<kBits, rows>;
  });
  kernel.reach = p.transpose_w ? Reach::kAny : Reach::kWide;
  return kernel;
}

}  // namespace

ProductKernel ChooseScaled(const ScaledProduct& p, int64_t) {
  return p.bits == 8 ? Choose<8>(p) : Choose<4>(p);
}

}  // namespace bfc::cpu::BFC_ISA
