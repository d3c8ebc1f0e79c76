// The three transforms of Winograd's F(2 x 2, 3 x 3). cpu/winograd.h describes the method.

#include "cpu/kernels/entries.h"
#include "cpu/kernels/gathered_tiles.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kCount = kLanes<float>;

// Applies a transform of kIn values to kOut along both axes of a square.
template <int kIn, int kOut, class Get, class Transform, class Put>
BFC_INLINE void TransformSquare(Get get, Transform transform, Put put) {
  F32 across[kIn][kOut];
  BFC_UNROLL for (int i = 0; i < kIn; ++i) {
    F32 row[kIn];
    BFC_UNROLL for (int j = 0; j < kIn; ++j) row[j] = get(i * kIn + j);
    transform(row, across[i]);
  }
  BFC_UNROLL for (int j = 0; j < kOut; ++j) {
    F32 column[kIn], down[kOut];
    BFC_UNROLL for (int i = 0; i < kIn; ++i) column[i] = across[i][j];
    transform(column, down);
    BFC_UNROLL for (int i = 0; i < kOut; ++i) put(i * kOut + j, down[i]);
  }
}

void TransformInputs(const float* const* pixels, int64_t channel, int64_t channels, float* to,
                     int64_t point_stride) {
  const auto transform = [](const F32(&d)[4], F32(&v)[4]) BFC_INLINE_LAMBDA {
    v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[1] - d[3];
  };
  for (int64_t i = 0; i < channels; i += kCount) {
    TransformSquare<4, 4>([=](int at) { return Load<float>(pixels[at] + channel + i); }, transform,
                          [=](int point, F32 v) { Store(to + point * point_stride + i, v); });
  }
}

void TransformWeights(const PackedTaps& taps, float* to, int64_t point_stride) {
  const auto transform = [](const F32(&g)[3], F32(&u)[4]) BFC_INLINE_LAMBDA {
    const F32 ends = (g[0] + g[2]) * 0.5f;
    u[0] = g[0], u[1] = Madd(g[1], Splat(0.5f), ends);
    u[2] = Madd(g[1], Splat(-0.5f), ends), u[3] = g[2];
  };
  const int64_t pitch = taps.pitch, down = taps.down * pitch, across = taps.across * pitch;
  for (int64_t channel = 0; channel < taps.channels; ++channel, to += pitch) {
    const float* const from = taps.first + channel * taps.next_channel * pitch;
    for (int64_t i = 0; i < pitch; i += kCount) {
      TransformSquare<3, 4>(
          [=](int tap) { return Load<float>(from + tap / 3 * down + tap % 3 * across + i); },
          transform, [=](int point, F32 v) { Store(to + point * point_stride + i, v); });
    }
  }
}

bool FinishSquare(const float* sums, int64_t point_stride, int64_t columns,
                  const Destination& square) {
  const auto transform = [](const F32(&m)[4], F32(&y)[2]) BFC_INLINE_LAMBDA {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] - m[3];
  };
  constexpr int kPitch = kTileVectors * kCount;
  alignas(kCacheLine) float outputs[4][kPitch];
  F32 poison = {};
  for (int64_t i = 0; i < columns; i += kCount) {
    TransformSquare<4, 2>([=](int point) { return Load<float>(sums + point * point_stride + i); },
                          transform,
                          [&](int pixel, F32 y) {
                            Store(outputs[pixel] + i, y);
                            poison = Madd(y, F32{}, poison);
                          });
  }
  const int64_t* const offsets = square.out_offsets;
  if (offsets[3] >= 0) {
    FinishRows(square, outputs[0], kPitch, 0, 4, columns);
  } else {
    for (int pixel = 0; pixel < 3; ++pixel) {
      if (offsets[pixel] >= 0) FinishRows(square, outputs[pixel], kPitch, pixel, 1, columns);
    }
  }
  return SumLanes(poison) == 0;
}

}  // namespace

const WinogradKernels kWinogradKernels = {TransformInputs, TransformWeights, FinishSquare};

}  // namespace bfc::cpu::BFC_ISA
