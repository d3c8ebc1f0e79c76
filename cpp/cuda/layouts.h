// The weight formats. A layout is one stage of a block's pipeline, in shared memory, with
//   Copy(p, matrix, column, k)  starts to fill it, with zeros beyond the matrix
//   Read(p, column, k, w)       one lane's weights: 4 columns, kColumnStride apart, kRun deep
//   ReadBytes(column, k, w)     the same as packed int8, if they are integers
//   Scales(column, k)           what those columns' sums must be multiplied by, if kScaled
//
// A warp works on a patch of 32 columns by 4 runs: lane 4 g + t has run t of column set g.

#pragma once

#include "cuda/numbers.h"

namespace bfc::cuda {

// How a stage is divided among the warps. It holds 8 or 16 KB of weights.
template <int kBits, int kRowCount, int kOneRowColumnWarps>
struct Shape {
  static constexpr int kRows = kRowCount;
  static constexpr int kRun = kBits <= 16 ? 8 : 128 / kBits;
  // With one row, narrow tiles fill the chip without a second pass. With more, wide ones save on x.
  static constexpr int kColumnWarps = kRows == 1 ? kOneRowColumnWarps : 4;
  static constexpr int kDepthWarps = kWarps / kColumnWarps;
  static constexpr int kPatches = kBits == 4 || (kBits == 8 && kRows > 1) ? 2 : 1;  // for each warp
  static constexpr int kColumns = 32 * kColumnWarps, kDepth = kDepthWarps * kPatches * 4 * kRun;
  static constexpr int kColumnStride = 1;
  static constexpr bool kScaled = false;
};

// Starts to fill 16 bytes with `count` values from any address, and then zeros.
template <class T>
BFC_DEVICE void CopySome(void* to, const T* from, int count) {
  constexpr int kWidth = 16 / sizeof(T);
  if (count > 0 && IsAligned(from, 16)) return StartCopy(to, from, count * sizeof(T));
  At<Vector<T, kWidth>>(to) = LoadSome<kWidth>(from, count);
}

// A rectangle of a row-major array. Lanes read kSpan bytes from places kApart bytes apart, which
// would fall in the same banks, so each such stretch has its 128-byte rows permuted differently.
template <class T, int kLines, int kLength, int kApart, int kSpan = 32>
struct alignas(128) Tile {
  static constexpr int kWidth = 16 / sizeof(T), kLineVectors = kLength / kWidth;
  static constexpr int kLinesAtOnce = kThreads / kLineVectors;
  static_assert(kApart % 128 == 0 && kThreads % kLineVectors == 0 && kLines % kLinesAtOnce == 0);
  char bytes[kLines * kLength * sizeof(T)];

  static BFC_DEVICE unsigned Offset(unsigned line, unsigned i) {
    const unsigned offset = (line * kLength + i) * unsigned{sizeof(T)};
    return offset ^ (offset / kApart * kSpan % 128);
  }

  template <int N>
  BFC_DEVICE Vector<T, N> Get(int line, int i) const {
    return At<Vector<T, N>>(bytes + Offset(line, i));
  }

  // From `matrix` of [lines, length] matrices, starting at `line` and `start`.
  BFC_DEVICE void Copy(const void* array, int64_t matrix, int64_t lines, int64_t length,
                       int64_t line, int64_t start) {
    const int first = threadIdx.x / kLineVectors, i = threadIdx.x % kLineVectors * kWidth;
    const T* from =
        static_cast<const T*>(array) + (matrix * lines + line + first) * length + start + i;
    if (line + kLines <= lines && start + kLength <= length && length % kWidth == 0 &&
        IsAligned(array, 16)) {
      BFC_UNROLL for (int j = 0; j < kLines; j += kLinesAtOnce) {
        StartCopy(bytes + Offset(first + j, i), from + j * length, 16);
      }
      return;
    }
    const int count = Filled(length - start - i, kWidth);
    BFC_ROLLED for (int j = 0; j < kLines; j += kLinesAtOnce) {
      CopySome(bytes + Offset(first + j, i), from + j * length,
               line + first + j < lines ? count : 0);
    }
  }
};

// w is [depth, columns]. A tile's lines are at least a 128-byte cache line long.
template <class W, int kRows, class S = Shape<8 * sizeof(W), kRows, CeilDiv(4, sizeof(W))>>
struct DepthMajor : S {
  Tile<W, S::kDepth, S::kColumns, S::kRun * S::kColumns * sizeof(W)> tile;

  BFC_DEVICE void Copy(const Product& p, int64_t matrix, int64_t column, int64_t k) {
    tile.Copy(p.w.data, matrix, p.depth, p.columns, k, column);
  }

  BFC_DEVICE void Read(const Product&, int column, int k, Wide<W> (&w)[4][S::kRun]) const {
    BFC_UNROLL for (int j = 0; j < S::kRun; ++j) {
      const auto line = tile.template Get<4>(k + j, column);
      BFC_UNROLL for (int c = 0; c < 4; ++c) w[c][j] = line[c];
    }
  }

  BFC_DEVICE void ReadBytes(int column, int k, uint32_t (&w)[4][2]) const {
    BFC_UNROLL for (int half = 0; half < 2; ++half) {
      const auto line = [&](int j) {
        return tile.template Get<4>(k + 4 * half + j, column).words[0];
      };
      // Transposes 4 x 4 bytes, by interleaving bytes and then pairs.
      BFC_UNROLL for (int c = 0; c < 4; c += 2) {
        const uint32_t early = __byte_perm(line(0), line(1), 0x5140 + 0x1111 * c);
        const uint32_t late = __byte_perm(line(2), line(3), 0x5140 + 0x1111 * c);
        w[c][half] = __byte_perm(early, late, 0x5410);
        w[c + 1][half] = __byte_perm(early, late, 0x7632);
      }
    }
  }
};

// w is [columns, depth].
template <class W, int kRows, class S = Shape<8 * sizeof(W), kRows, 1>>
struct ColumnMajor : S {
  static constexpr int kColumnStride = 8;
  Tile<W, S::kColumns, S::kDepth, S::kDepth * sizeof(W), 4 * S::kRun * sizeof(W)> tile;

  BFC_DEVICE void Copy(const Product& p, int64_t matrix, int64_t column, int64_t k) {
    tile.Copy(p.w.data, matrix, p.columns, p.depth, column, k);
  }

  BFC_DEVICE void Read(const Product&, int column, int k, Wide<W> (&w)[4][S::kRun]) const {
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      const auto run = tile.template Get<S::kRun>(column + c * kColumnStride, k);
      BFC_UNROLL for (int j = 0; j < S::kRun; ++j) w[c][j] = run[j];
    }
  }

  BFC_DEVICE void ReadBytes(int column, int k, uint32_t (&w)[4][2]) const {
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      const auto run = tile.template Get<8>(column + c * kColumnStride, k);
      w[c][0] = run.words[0], w[c][1] = run.words[1];
    }
  }
};

// kN outputs by kK inputs of a quantized matrix, with a copy of its group's numbers for each block.
template <int kBits, int kN, int kK>
struct QuantizedTile {
  static constexpr int kPanels = kN / kPanel, kBlocks = kK / kBlock, kPerWord = 32 / kBits;
  static_assert(4 * kPanels * kBlocks <= kThreads, "a thread copies at most one vector of these");
  Tile<uint32_t, kPanels, kK / kPerWord * kPanel, 128> codes;
  alignas(16) float scales[kPanels][kBlocks][kPanel];
  alignas(16) int8_t zero_points[kPanels][kBlocks][kPanel];

  BFC_DEVICE void Copy(const QuantizedProduct& p, int64_t matrix, int64_t n, int64_t k) {
    const int64_t first_panel = n / kPanel;
    codes.Copy(p.w.data, matrix, p.panels, p.words * kPanel, first_panel, k / kPerWord * kPanel);
    const unsigned entry = threadIdx.x / 4, lane = threadIdx.x % 4 * 4;
    if (entry >= kPanels * kBlocks) return;
    const unsigned panel = entry / kBlocks, block = entry % kBlocks;
    const int64_t group = Group(p, k + block * kBlock);
    const int64_t at =
        ((matrix * p.panels + first_panel + panel) * p.scale_groups + group) * kPanel;
    const bool inside = first_panel + panel < p.panels && group < p.scale_groups;
    CopySome(&scales[panel][block][lane],
             static_cast<const float*>(p.scale.values.data) + at + lane, inside ? 4 : 0);
    if (p.zero_point && lane == 0) {
      CopySome(zero_points[panel][block], p.zero_point + at, inside ? kPanel : 0);
    }
  }

  // A division costs as much as the rest of Copy, and the usual groups need none.
  static BFC_DEVICE int64_t Group(const QuantizedProduct& p, int64_t k) {
    if (p.scale_groups == 1) return 0;
    return p.group_size & (p.group_size - 1) ? k / p.group_size : k >> (__ffsll(p.group_size) - 1);
  }

  // Each of these is for the four outputs from n on, at input k.
  BFC_DEVICE Vector<uint32_t, 4> Words(unsigned n, unsigned k) const {
    return codes.template Get<4>(n / kPanel, k / kPerWord * kPanel + n % kPanel);
  }
  BFC_DEVICE Vector<float, 4> Scales(unsigned n, unsigned k) const {
    return At<Vector<float, 4>>(&scales[n / kPanel][k / kBlock][n % kPanel]);
  }
  BFC_DEVICE Vector<int8_t, 4> ZeroPoints(unsigned n, unsigned k) const {
    return At<Vector<int8_t, 4>>(&zero_points[n / kPanel][k / kBlock][n % kPanel]);
  }

  // A word's i-th code. These kernels rely on where the first two steps of 4-bit codes lie.
  static_assert(kFourBits.steps[0][0].shift == 0 && kFourBits.steps[1][0].shift == 4 &&
                kFourBits.steps[1][0].word == 0);
  static BFC_DEVICE float Code(uint32_t word, int i) {
    return kBits == 8 ? ByteToFloat(word, i) : NibbleToFloat(word, i % 4 * 2 + i / 4);
  }
};

// Quantized weights, summed over K.
template <int kBits, int kRows, class S = Shape<kBits, kRows, 1>>
struct Quantized : S {
  static constexpr bool kScaled = true;
  static constexpr int kByteFactor = kBits == 4 ? 16 : 1;  // ReadBytes gives codes times this
  using Codes = QuantizedTile<kBits, S::kColumns, S::kDepth>;
  Codes tile;

  BFC_DEVICE void Copy(const QuantizedProduct& p, int64_t matrix, int64_t column, int64_t k) {
    tile.Copy(p, matrix, column, k);
  }

  BFC_DEVICE void Read(const QuantizedProduct& p, int column, int k, float (&w)[4][8]) const {
    BFC_UNROLL for (int j = 0; j < 8; j += Codes::kPerWord) {
      const auto line = tile.Words(column, k + j);
      BFC_UNROLL for (int c = 0; c < 4; ++c) {
        BFC_UNROLL for (int i = 0; i < Codes::kPerWord; ++i) w[c][j + i] =
            Codes::Code(line.words[c], i);
      }
    }
    if (!p.zero_point) return;
    const auto zero_points = tile.ZeroPoints(column, k);
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      BFC_UNROLL for (float& value : w[c]) value -= zero_points[c];
    }
  }

  BFC_DEVICE void ReadBytes(int column, int k, uint32_t (&w)[4][2]) const {
    BFC_UNROLL for (int half = 0; half < 2; ++half) {
      const auto line = tile.Words(column, kBits == 8 ? k + 4 * half : k);
      BFC_UNROLL for (int c = 0; c < 4; ++c) {
        w[c][half] = kBits == 8 ? line.words[c] : line.words[c] << (4 - 4 * half) & 0xf0f0f0f0;
      }
    }
  }

  // 4-bit codes as pairs of bfloat16: those at k + (0, 2), (4, 6), (1, 3) and (5, 7).
  BFC_DEVICE void ReadPairs(const QuantizedProduct& p, int column, int k,
                            uint32_t (&w)[4][4]) const {
    static_assert(kBits == 4);
    constexpr uint32_t kZero = 0x43084308;  // 128 + 8, whose last bit is worth one
    const auto line = tile.Words(column, k);
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      BFC_UNROLL for (int j = 0; j < 4; ++j) {
        w[c][j] = SubtractPairs(MaskAndFlip(line.words[c] >> 4 * j, 0x000f000f, kZero), kZero);
      }
    }
    if (!p.zero_point) return;
    const auto zero_points = tile.ZeroPoints(column, k);
    BFC_UNROLL for (int c = 0; c < 4; ++c) {
      const uint32_t twice = __byte_perm(__float_as_uint(zero_points[c]), 0, 0x3232);
      BFC_UNROLL for (uint32_t& pair : w[c]) pair = SubtractPairs(pair, twice);
    }
  }

  BFC_DEVICE Vector<float, 4> Scales(int column, int k) const { return tile.Scales(column, k); }
};

// Quantized weights, summed over N. The scales change along the sum, so Read applies them.
template <int kBits, int kRows, class S = Shape<kBits, kRows, 1>>
struct QuantizedBackward : S {
  using Codes = QuantizedTile<kBits, S::kDepth, S::kColumns>;
  Codes tile;

  BFC_DEVICE void Copy(const QuantizedProduct& p, int64_t matrix, int64_t column, int64_t n) {
    tile.Copy(p, matrix, n, column);
  }

  BFC_DEVICE void Read(const QuantizedProduct& p, int column, int n, float (&w)[4][8]) const {
    BFC_UNROLL for (int j = 0; j < 8; j += 4) {
      const auto line = tile.Words(n + j, column);
      const auto scales = tile.Scales(n + j, column);
      const auto zero_points = p.zero_point ? tile.ZeroPoints(n + j, column) : Vector<int8_t, 4>{};
      BFC_UNROLL for (int i = 0; i < 4; ++i) {
        const uint32_t word = line.words[i] >> (column % Codes::kPerWord);  // to the high nibbles
        BFC_UNROLL for (int c = 0; c < 4; ++c) {
          w[c][j + i] = (Codes::Code(word, c) - zero_points[i]) * scales[i];
        }
      }
    }
  }
};

}  // namespace bfc::cuda
