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
  for (int64_t r = row; r < row + rows; ++r) {
    for (int64_t column = 0; column < columns; column += kCacheLine / sizeof(float)) {
      const int64_t at = to.out_offsets[r] + column;
      if (to.epilogue.residual) Prefetch(Address(to.epilogue.residual + at));
      Prefetch(Address(to.out + at));
    }
  }
}

// `tile(rows, x, fetch_offsets, from, to)` gets a pointer for each of its rows, prefetches
// `fetches` lines, and writes its sums plus any earlier ones. It has kTileRows rows or one fewer:
// mixing those two heights wastes no row once there are a few tiles.
template <class Tile>
BFC_INLINE void ForGatheredTiles(const GatheredProduct& p, int64_t fetches, Tile tile) {
  constexpr int kRows = kTileRows;
  alignas(kCacheLine) float spare[kRows * kTileVectors * kLanes<float>];
  const int64_t pitch = RoundUp(p.columns, kLanes<float>);
  const int64_t tiles = CeilDiv(p.rows, kRows), tall = tiles - (tiles * kRows - p.rows);
  int64_t fetched = 0;
  for (int64_t i = 0, row = 0; row < p.rows; ++i) {
    const int height = i < tall ? kRows : kRows - 1;
    const int64_t rows = Min(height, p.rows - row);
    const float* x[kRows];
    for (int r = 0; r < kRows; ++r) x[r] = p.x + p.row_offsets[Min(row + r, p.rows - 1)];
    if (p.destination) PrefetchRows(*p.destination, row, rows, p.columns);
    float* const sums = p.sums + row * pitch;
    tile(height, x, p.fetch_offsets + fetched, p.is_first ? nullptr : sums,
         p.destination ? spare : sums);
    if (p.destination) FinishRows(*p.destination, spare, pitch, row, rows, p.columns);
    fetched = Min(fetched + fetches, p.fetches);
    row += rows;
  }
  for (; fetched < p.fetches; ++fetched) Prefetch<true>(p.upcoming + p.fetch_offsets[fetched]);
}

}  // namespace bfc::cpu::BFC_ISA
