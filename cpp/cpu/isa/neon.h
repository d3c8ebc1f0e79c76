// AArch64 NEON: 32 registers of 16 bytes. It is compiled with and without the dot-product
// and matrix instructions. vector_types.h explains the vocabulary.

#pragma once

#include <arm_neon.h>

#define BFC_VECTOR_BYTES 16
#include "cpu/isa/vector_types.h"

namespace bfc::cpu::BFC_ISA {

BFC_INLINE F32 Madd(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
BFC_INLINE F64 Madd(F64 a, F64 b, F64 c) {
  return F64(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
}

BFC_INLINE F32 Widen(const BF16* p) { return F32(vshll_n_u16(LoadBits<uint16x4_t>(p), 16)); }
BFC_INLINE F32 Widen(const F16* p) { return F32(vcvt_f32_f16(LoadBits<float16x4_t>(p))); }
BFC_INLINE F32 Widen(const int8_t* p) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(LoadBits<uint32_t>(p)));
  return F32(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))));
}
BFC_INLINE Halves HighHalves(U32 v) { return __builtin_convertvector(v >> 16, Halves); }
BFC_INLINE Bytes LowBytes(U32 v) {
  const uint8x16_t picked = vqtbl1q_u8(uint8x16_t(v), uint8x16_t(vdupq_n_u32(0x0c080400)));
  return LoadBits<Bytes>(&picked);
}
BFC_INLINE Halves ToF16(F32 v) {
  return Halves(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(v))));
}

BFC_INLINE U32 LookUpBytes(U32 table, U32 indices) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

using IntX = U32;

BFC_INLINE U32 IntWeights(U32 bytes) { return bytes; }
BFC_INLINE IntX ToIntX(U32 bytes) { return bytes; }
BFC_INLINE U32 IntMadd(U32 w, IntX x, U32 sums) {
  const int8x16_t a = int8x16_t(w), b = int8x16_t(x);
#if defined(__ARM_FEATURE_DOTPROD)
  return U32(vdotq_s32(int32x4_t(sums), a, b));
#else
  // Two products of -128 and -128 would overflow int16, so they are added only once widened.
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
  return sums + U32(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b))));
#endif
}

constexpr int kUnsignedOffset = 0, kNibbleSumBits = 32;

BFC_INLINE U32 NibbleMadd(U32 u, U32 s, U32 sums) { return IntMadd(u, s, sums); }
BFC_INLINE U32 NibbleTotals(U32 sums) { return sums; }

#if defined(BFC_HAS_i8mm)

// smmla multiplies two rows by two columns over two steps, which is twice the work of sdot. Its
// sums are a square: both columns of the upper row, and then of the lower.
struct Squares {
  static BFC_INLINE U32 MultiplyAdd(U32 columns, U32 rows, U32 sums) {
    return U32(vmmlaq_s32(int32x4_t(sums), int8x16_t(rows), int8x16_t(columns)));
  }
  // Turns two steps of four columns into the operands for columns 0 and 1, and for 2 and 3.
  static BFC_INLINE TwoParts Columns(U32 first, U32 second) {
    const uint32x4_t a = uint32x4_t(first), b = uint32x4_t(second);
    return {U32(vzip1q_u32(a, b)), U32(vzip2q_u32(a, b))};
  }
  static BFC_INLINE U32 Rows(const uint32_t* upper, const uint32_t* lower) {
    return U32(vcombine_u32(vld1_u32(upper), vld1_u32(lower)));
  }
  // One row of two squares that lie side by side.
  static BFC_INLINE U32 Row(U32 left, U32 right, bool is_lower) {
    const uint64x2_t a = uint64x2_t(left), b = uint64x2_t(right);
    return U32(is_lower ? vzip2q_u64(a, b) : vzip1q_u64(a, b));
  }
};

#endif

}  // namespace bfc::cpu::BFC_ISA
