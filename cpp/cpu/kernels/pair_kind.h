// The arithmetic for products whose two sides are both bfloat16, on a target with PairMadd. A word
// is two values that are neighbours along the depth. Each product is exact, and sums are float32.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

struct PairKind {
  using Value = uint16_t;  // the bits, which only PairMadd reads as numbers
  using Word = float;
  using V = F32;
  using X = F32;
  static constexpr int kDepth = 2;
  // As with VNNI, a product takes one instruction and no temporary.
  static constexpr Tiles kTiles = kIntTiles;

  static BFC_INLINE void Prepare(Input x, int64_t offset, int64_t count, void* to) {
    __builtin_memcpy(to, static_cast<const Value*>(x.data) + offset, count * sizeof(Value));
  }
  static BFC_INLINE V MultiplyAdd(V w, X x, V sums) { return PairMadd(w, x, sums); }
  static BFC_INLINE V AlongDepth(const Value* p) { return LoadBits<V>(p); }
  static BFC_INLINE V AsWeights(V words) { return words; }
  template <bool kInOrder>
  static BFC_INLINE void AcrossRows(const Value* p, int64_t stride, V* to) {
    const U16 even = Load<Value>(p), odd = Load<Value>(p + stride);
    to[0] = V(Shuffle<Zip<0, kLanes<Value>>>(even, odd));
    to[1] = V(Shuffle<Zip<1, kLanes<Value>>>(even, odd));
  }
  static BFC_INLINE void PutInOrder(const V* from, V* to) { to[0] = from[0], to[1] = from[1]; }
};

}  // namespace bfc::cpu::BFC_ISA
