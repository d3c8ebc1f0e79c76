// The integer vocabulary for x86 without VNNI, at any width. It is built on two instructions, which
// the including header provides: PairProducts is vpmaddubsw, and AddPairs is vpmaddwd by ones.

#pragma once

namespace bfc::cpu::BFC_ISA {

// vpmaddubsw saturates unless its unsigned bytes are at most 128, so it gets the sizes of x, and
// the weights take the signs. Negating -128 would overflow. Flipping its bits gives one less than
// the negation, and what that leaves out is the excess.
using IntX = TwoParts;
#define BFC_X_FLIPS_WEIGHTS  // IntMadd flips the bits of the weights that are set in x's first
                             // part.

BFC_INLINE U32 IntWeights(U32 bytes) { return bytes; }
BFC_INLINE IntX ToIntX(U32 bytes) {
  const U8 signs = U8(Vector<int8_t>(bytes) < 0);
  return {U32(signs), U32((U8(bytes) ^ signs) - signs)};
}

constexpr int kUnsignedOffset = 128, kNibbleSumBits = 16;

// InRegister stops the compiler from regrouping the additions as a tree, which would need more
// registers than there are.
BFC_INLINE U32 NibbleMadd(U32 u, U32 s, U32 sums) {
  return InRegister(U32(U16(sums) + U16(PairProducts(u, s))));  // 8 * 2 * 15 * 127 fits in int16
}
BFC_INLINE U32 NibbleTotals(U32 sums) { return AddPairs(sums); }
BFC_INLINE U32 IntMadd(U32 w, IntX x, U32 sums) {
  return InRegister(sums + AddPairs(PairProducts(x.second, w ^ x.first)));
}

}  // namespace bfc::cpu::BFC_ISA
