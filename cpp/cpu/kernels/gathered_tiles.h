// Covers a convolution's rows with tiles, and finishes each while it is in the first cache.

#pragma once

#include "cpu/kernels/functions.h"
#include "cpu/window_kernels.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kTileRows = kFloatTiles.outer.rows, kTileVectors = kFloatTiles.outer.width;

template <ImageActivation kActivation>
BFC_INLINE F32 ActivateImage(F32 z) {
  switch (kActivation) {
    case ImageActivation::kNone:
      return z;
    case ImageActivation::kRelu:
      return Activate<float>(z, Activation::kRelu);
    case ImageActivation::kRelu6:
      return Activate<float>(z, Activation::kRelu6);
    case ImageActivation::kTanhGelu:
      return Activate<float>(z, Activation::kGelu);
    case ImageActivation::kSilu:
      return Activate<float>(z, Activation::kSilu);
    case ImageActivation::kGelu:
      return 0.5f * z * Erfc(z * -0.70710678f);
    case ImageActivation::kHardSwish:
      return z * (Activate<float>(z + 3, Activation::kRelu6) * (1.f / 6));
  }
  Refused();
}

// `sums` has `rows` rows, `pitch` apart, and the first is row `row` of the destination.
template <ImageActivation kActivation>
void FinishRowsWith(const Destination& to, const float* sums, int64_t pitch, int64_t row,
                    int64_t rows, int64_t columns) {
  const Epilogue epilogue = to.epilogue;
  const int64_t* const offsets = to.out_offsets + row;
  float* const out = to.out;
  const auto finish = [&](int64_t column, auto lanes) BFC_INLINE_LAMBDA {
    const auto get = [&](const float* p) { return lanes.template Get<float>(p + column); };
    // Adding -0 changes no value, not even a zero's sign.
    const F32 scale = epilogue.scale ? get(epilogue.scale) : Splat(1.f);
    const F32 bias = epilogue.bias ? get(epilogue.bias) : Splat(-0.f);
    for (int64_t r = 0; r < rows; ++r) {
      F32 z = Madd(Load<float>(sums + r * pitch + column), scale, bias);
      if (epilogue.residual) z += get(epilogue.residual + offsets[r]);
      lanes.Put(out + offsets[r] + column, ActivateImage<kActivation>(z));
    }
  };
  if (columns < kLanes<float>) return finish(0, Part{columns & (kLanes<float> - 1)});
  // A last vector that overlaps the one before it is far quicker than part of one.
  for (int64_t column = 0; column < columns; column += kLanes<float>) {
    finish(Min(column, columns - kLanes<float>), Whole{});
  }
}

inline void FinishRows(const Destination& to, const float* sums, int64_t pitch, int64_t row,
                       int64_t rows, int64_t columns) {
  using A = ImageActivation;
  static constexpr decltype(&FinishRowsWith<A::kNone>) kInOrder[] = {
      FinishRowsWith<A::kNone>,     FinishRowsWith<A::kRelu>, FinishRowsWith<A::kRelu6>,
      FinishRowsWith<A::kTanhGelu>, FinishRowsWith<A::kSilu>, FinishRowsWith<A::kGelu>,
      FinishRowsWith<A::kHardSwish>};
  kInOrder[static_cast<int>(to.epilogue.activation)](to, sums, pitch, row, rows, columns);
}

// Asks for the lines that `FinishRows` will touch, so that they arrive while the tile is summed.
BFC_INLINE void PrefetchRows(const Destination& to, int64_t row, int64_t rows, int64_t columns) {
  const auto fetch = [&](const float* first) BFC_INLINE_LAMBDA {
    for (int64_t r = row; r < row + rows; ++r) {
      BFC_UNROLL for (int at = 0; at < kTileVectors * kVectorBytes; at += kCacheLine) {
        if (at < columns * int64_t{sizeof(float)})
          Prefetch(Address(first + to.out_offsets[r]) + at);
      }
    }
  };
  if (to.epilogue.residual) fetch(to.epilogue.residual);
  fetch(to.out);
}

// The work of one tile.
struct TileRows {
  int count;                  // kTileRows, or one fewer
  const float* x[kTileRows];  // Beyond the product's last row, they repeat that.
  const int64_t* fetch_offsets;
  const float* from;  // any earlier sums, which it adds
  float* to;
  // If present, it calls `FinishInRegisters` with these in place of writing to `to`.
  const int64_t* out_offsets;
};

// The epilogue of whole vectors whose activation is at most a clamp. In a shallow layer, a trip
// through memory and a call would take as long as the sums do.
template <int kRows, int kVectors>
BFC_INLINE void FinishInRegisters(const Destination& to, const int64_t* offsets,
                                  F32 (&tile)[kRows][kVectors]) {
  const auto [scale, bias, residual, activation] = to.epilogue;
  float* const out = to.out;
  const F32 low = Splat(activation == ImageActivation::kNone ? -__builtin_inff() : 0);
  const F32 high = Splat(activation == ImageActivation::kRelu6 ? 6 : __builtin_inff());
  BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
    const F32 factor = scale ? Load<float>(scale + v * kLanes<float>) : Splat(1.f);
    const F32 term = bias ? Load<float>(bias + v * kLanes<float>) : Splat(-0.f);
    BFC_UNROLL for (int r = 0; r < kRows; ++r) tile[r][v] = Madd(tile[r][v], factor, term);
  }
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    const int64_t row = offsets[r];
    if (residual) {
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[r][v] += Load<float>(residual + row + v * kLanes<float>);
      }
    }
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 z = tile[r][v] > high ? high : tile[r][v];
      Store(out + row + v * kLanes<float>, z <= low ? low : z);
    }
  }
}

// Calls `tile(rows)`, which prefetches `fetches` lines. Mixing two heights of tile wastes no row
// once there are a few tiles.
template <class Tile>
BFC_INLINE void ForGatheredTiles(const GatheredProduct& p, int64_t fetches, bool may_finish,
                                 Tile tile) {
  alignas(kCacheLine) float spare[kTileRows * kTileVectors * kLanes<float>];
  const int64_t pitch = RoundUp(p.columns, kLanes<float>);
  const int64_t tiles = CeilDiv(p.rows, kTileRows), tall = tiles - (tiles * kTileRows - p.rows);
  const Destination* const to = p.destination;
  may_finish &= to && p.columns == pitch && to->epilogue.activation <= ImageActivation::kRelu6;
  int64_t fetched = 0;
  for (int64_t i = 0, row = 0; row < p.rows; ++i) {
    TileRows own;
    own.count = i < tall ? kTileRows : kTileRows - 1;
    const int64_t rows = Min(own.count, p.rows - row);
    for (int r = 0; r < kTileRows; ++r) own.x[r] = p.x + p.row_offsets[Min(row + r, p.rows - 1)];
    float* const sums = p.sums + row * pitch;
    own.fetch_offsets = p.fetch_offsets + fetched;
    own.from = p.is_first ? nullptr : sums, own.to = to ? spare : sums;
    own.out_offsets = may_finish && rows == own.count ? to->out_offsets + row : nullptr;
    if (to) PrefetchRows(*to, row, rows, p.columns);
    tile(own);
    if (to && !own.out_offsets) FinishRows(*to, spare, pitch, row, rows, p.columns);
    fetched = Min(fetched + fetches, p.fetches);
    row += rows;
  }
  for (; fetched < p.fetches; ++fetched) Prefetch<true>(p.upcoming + p.fetch_offsets[fetched]);
}

}  // namespace bfc::cpu::BFC_ISA
