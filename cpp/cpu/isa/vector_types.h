// The vector types, for the width that an instruction set's header has chosen. They are the
// compiler's own vectors, so arithmetic, shifts, comparisons and `?:` work on them lane by lane.
//
// Such a header defines `BFC_VECTOR_BYTES`, includes this, and then provides:
//
//   kName                  its name in JAX_BIASFC_ISA
//   kOuterTile, kDotTile, kIntDotTile, kPanelTile, kIntPanelTile
//                          the largest register tile of each kernel
//   Madd(a, b, c)          a * b + c on F32 and F64
//   Widen(p)               an F32 from BF16, F16 or int8_t elements
//   HighHalves(v)          the top 16 bits of each lane of a U32
//   ToF16(v)               F32 rounded to the bits of float16
//
// For exact int8, a 32-bit lane holds kIntDepth consecutive values along the depth: two as int16,
// or four as int8. Weights have kWeightOffset added to them, where the hardware wants them
// unsigned.
//
//   LoadAlongDepth(p)        the lanes from one run of weights
//   LoadAcrossRows(p, step)  the lanes from kIntDepth rows of weights, `step` apart
//   IntMadd(w, x, sums)      adds each lane's dot product to its sum, wrapping around
//
// For 4-bit weights, a lane holds four bytes: from 0 to 15 in w, and signed in x.
//
//   NibbleMadd(w, x, sums)   adds each lane's dot product, for up to 8 steps, to any form of sums
//   NibbleTotals(sums)       that form as int32

#pragma once

#include <cstdint>

#define BFC_INLINE inline __attribute__((always_inline))

namespace bfc::cpu::BFC_ISA {

constexpr int kVectorBytes = BFC_VECTOR_BYTES;

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

using F32 = Vector<float>;
using F64 = Vector<double>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t>;
using U16 = Vector<uint16_t>;
using Halves = Vector<uint16_t, kVectorBytes / 2>;  // as many lanes as F32
using Bytes = Vector<int8_t, kVectorBytes / 4>;     // likewise

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

// `rows` of x against `width` vectors of columns, or in a dot kernel, `width` columns.
struct Tile {
  int rows, width;
};

template <class V>
BFC_INLINE V LoadBits(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
BFC_INLINE void StoreBits(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

}  // namespace bfc::cpu::BFC_ISA
