// Products of few rows with matrices that are interleaved: w is [positions, heads, width].
//
// To read one head at a time would take short pieces that lie far apart, which memory is slow at.
// So these kernels take a chunk of a few positions, which is one run of memory, and go through all
// its heads while they prefetch the next chunk in order.

#include "cpu/kernels/simd.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kChunk = 16;  // positions
constexpr int kTileRows = 4;
// With kTileRows, as many sums as fill half of the registers.
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
// A narrow cache has small chunks, and then the next one is too near to arrive in time.
constexpr int64_t kLeastBytesAhead = 8 << 10;

// One head of one chunk, and up to kTileRows rows of x and of the sums.
template <class Element>
struct Tile {
  const float* x;
  const Element* w;
  float* sums;
  int64_t x_stride, w_stride, sums_stride;
  int64_t rows, positions, width;
};

// Prefetches as many bytes as a kernel reads. Later tiles of rows read them again, and so stand
// still.
struct Ahead {
  uintptr_t address;
  bool moves;

  template <int kBytes>
  BFC_INLINE void Fetch() {
    BFC_UNROLL for (int i = 0; i < kBytes; i += kCacheLine) Prefetch<true>(address + i);
    address += moves ? kBytes : 0;
  }
};

// Sums over the width, as the scores of attention do. There are as many sums as lanes, so that one
// SumEach finishes them all. Rows and positions beyond the last repeat it, and are not stored.
template <int kRows, class Element>
BFC_INLINE void SumOverWidth(const Tile<Element>& t, Ahead ahead) {
  constexpr int kPositions = kLanes<float> / kRows;
  const float* x[kRows];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) x[r] = t.x + Min(r, t.rows - 1) * t.x_stride;
  for (int64_t first = 0; first < t.positions; first += kPositions) {
    const int64_t count = Min(kPositions, t.positions - first);
    const Element* const w = t.w + first * t.w_stride;
    F32 tile[kLanes<float>];
    BFC_UNROLL for (F32& sum : tile) sum = F32{};
    const auto step = [&](int64_t k, auto lanes, int64_t last) __attribute__((always_inline)) {
      F32 held[kRows];
      BFC_UNROLL for (int r = 0; r < kRows; ++r) held[r] = lanes.template Get<float>(x[r] + k);
      BFC_UNROLL for (int c = 0; c < kPositions; ++c) {
        const F32 weights = lanes.template Get<float>(w + Min(c, last) * t.w_stride + k);
        BFC_UNROLL for (int r = 0; r < kRows; ++r) {
          tile[r * kPositions + c] = Madd(weights, held[r], tile[r * kPositions + c]);
        }
      }
    };
    int64_t k = 0;
    for (; count == kPositions && k + kLanes<float> <= t.width; k += kLanes<float>) {
      ahead.Fetch<kPositions * kLanes<float> * sizeof(Element)>();
      step(k, Whole{}, kPositions - 1);
    }
    for (; k < t.width; k += kLanes<float>) {
      step(k, Part{Min(kLanes<float>, t.width - k)}, count - 1);
    }
    float results[kLanes<float>];
    Store(results, SumEach(tile));
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      if (r >= t.rows) break;
      float* const to = t.sums + r * t.sums_stride + first;
      if (count == kPositions) {
        __builtin_memcpy(to, results + r * kPositions, kPositions * sizeof(float));
      } else {
        __builtin_memcpy(to, results + r * kPositions, count * sizeof(float));
      }
    }
  }
}

// Adds the chunk's terms to kVectors vectors of each row's sums, from `column` on.
template <int kRows, int kVectors, class Element, class Lanes>
BFC_INLINE void AddPositions(const Tile<Element>& t, int64_t column, Lanes lanes, Ahead& ahead) {
  const float* x[kRows];
  F32 tile[kRows][kVectors];
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    x[r] = t.x + Min(r, t.rows - 1) * t.x_stride;
    BFC_UNROLL for (F32& sum : tile[r]) sum = F32{};
  }
  const Element* w = t.w + column;
  for (int64_t k = 0; k < t.positions; ++k, w += t.w_stride) {
    ahead.Fetch<kVectors * kLanes<float> * sizeof(Element)>();
    F32 weights[kVectors];
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = lanes.template Get<float>(w + v * kLanes<float>);
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 value = Splat(x[r][k]);
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] =
          Madd(weights[v], value, tile[r][v]);
    }
  }
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    if (r >= t.rows) break;
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const to = t.sums + r * t.sums_stride + column + v * kLanes<float>;
      lanes.Put(to, lanes.template Get<float>(to) + tile[r][v]);
    }
  }
}

// Sums over the positions, as the weighted values of attention do.
template <int kRows, class Element>
BFC_INLINE void SumOverPositions(const Tile<Element>& t, Ahead ahead) {
  int64_t column = 0;
  for (; column + kTileVectors * kLanes<float> <= t.width; column += kTileVectors * kLanes<float>) {
    AddPositions<kRows, kTileVectors>(t, column, Whole{}, ahead);
  }
  for (; column + kLanes<float> <= t.width; column += kLanes<float>) {
    AddPositions<kRows, 1>(t, column, Whole{}, ahead);
  }
  if (column < t.width) {
    AddPositions<kRows, 1>(t, column, Part{(t.width - column) & (kLanes<float> - 1)}, ahead);
  }
}

template <bool kTransposed, int kRows, class Element>
__attribute__((noinline)) void RunTile(const Tile<Element> t, Ahead ahead) {
  if constexpr (kTransposed) {
    SumOverWidth<kRows>(t, ahead);
  } else {
    SumOverPositions<kRows>(t, ahead);
  }
}

template <bool kTransposed, class Element>
void RunChunks(const InterleavedProduct& p, const Element* stack, const Block& block, float* sums) {
  const int64_t begin = kTransposed ? block.column : block.k;
  const int64_t end = begin + (kTransposed ? block.columns : block.depth);
  Tile<Element> t;
  t.width = kTransposed ? p.depth : p.columns;
  t.x_stride = p.depth, t.w_stride = p.heads * t.width, t.sums_stride = p.columns;
  const Element* const w = stack + block.matrix * p.heads * p.depth * p.columns;
  const int64_t bytes_ahead = Max(kChunk * t.w_stride * sizeof(Element), kLeastBytesAhead);
  if (!kTransposed) __builtin_memset(sums, 0, p.heads * p.rows * p.columns * sizeof(float));
  for (int64_t first = begin; first < end; first += kChunk) {
    t.positions = Min(kChunk, end - first);
    int64_t x_group = block.group % p.x_groups;
    for (int64_t head = 0; head < p.heads; ++head) {
      t.w = w + first * t.w_stride + head * t.width;
      const uintptr_t next =
          Address(w + first * t.w_stride) + bytes_ahead + head * kChunk * t.width * sizeof(Element);
      for (int64_t row = 0; row < p.rows; row += kTileRows) {
        t.rows = Min(kTileRows, p.rows - row);
        t.x = static_cast<const float*>(p.x.data) + (x_group * p.rows + row) * p.depth;
        t.sums = sums + (head * p.rows + row) * p.columns;
        kTransposed ? void(t.sums += first) : void(t.x += first);
        const Ahead ahead = {next, row == 0};
        if (t.rows > 2) {
          RunTile<kTransposed, kTileRows>(t, ahead);
        } else {
          t.rows == 2 ? RunTile<kTransposed, 2>(t, ahead) : RunTile<kTransposed, 1>(t, ahead);
        }
      }
      if (++x_group == p.x_groups) x_group = 0;
    }
  }
}

}  // namespace

void InterleavedBlock(const InterleavedProduct& p, const Block& block, float* sums) {
  WithElements<float>(p.w, [&](auto* w) {
    p.transpose_w ? RunChunks<true>(p, w, block, sums) : RunChunks<false>(p, w, block, sums);
  });
}

}  // namespace bfc::cpu::BFC_ISA
