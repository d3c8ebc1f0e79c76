// Turns stored scales and offsets into floats. No kernel is compiled for a type of scale: that is
// one well-predicted branch for each group, outside the loop over its codes.

#pragma once

#include "cpu/kernels/codes.h"

namespace bfc::cpu::BFC_ISA {

struct PowerOfTwo {
  uint8_t exponent;
};

// A byte is the exponent field of a float32, except that 255 is NaN and not infinity.
BFC_INLINE F32 LoadScales(const PowerOfTwo* p) {
  const I32 byte = __builtin_convertvector(Load<float>(reinterpret_cast<const int8_t*>(p)), I32);
  return F32(byte == -1 ? U32(byte) : U32(byte) << 24 >> 1);
}
template <class Element>
BFC_INLINE F32 LoadScales(const Element* p) {
  return Load<float>(p);
}

template <class Use>
BFC_INLINE void WithScales(Scales scales, Use use) {
  switch (scales.type) {
    case ScaleType::kF32:
      return use(static_cast<const float*>(scales.data));
    case ScaleType::kF16:
      return use(static_cast<const F16*>(scales.data));
    case ScaleType::kBF16:
      return use(static_cast<const BF16*>(scales.data));
    case ScaleType::kPowerOfTwo:
      return use(static_cast<const PowerOfTwo*>(scales.data));
    case ScaleType::kI8:
      return use(static_cast<const int8_t*>(scales.data));
  }
}

BFC_INLINE F32 BlockFactors(Scales factors, int64_t at) {
  F32 loaded = {};
  WithScales(factors, [&](auto* values) {
    Prefetch(Address(values + at) + 2 * kCacheLine);
    loaded = LoadScales(values + at);
  });
  return loaded;
}

// A vector of outputs: its panel's position in the stack, and its first lane there.
struct Outputs {
  int64_t panel, lane;
};

// Reads the scales, or the offsets, of kWidth vectors of outputs as the groups go by. They are read
// between the codes, and not in a pass of their own, which would leave memory idle.
template <int kWidth>
class GroupReader {
 public:
  BFC_INLINE GroupReader(const QuantizedProduct& p, const PerGroup& from,
                         const Outputs (&outputs)[kWidth])
      : p_(p), from_(from), values_(from.values), outputs_(outputs) {
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      first_[v] = outputs[v].panel * p.scale_groups * kPanel + outputs[v].lane;
    }
  }

  // Groups must be read in order.
  BFC_INLINE void Read(int64_t group, F32 (&to)[kWidth]) {
    if (group >= factors_end_) ReadFactors(group);
    WithScales(values_, [&](auto* values) BFC_INLINE_LAMBDA {
      BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
        const auto* at = values + first_[v] + group * kPanel;
        if (v * kFloatLanes % kPanel == 0) Prefetch(Address(at) + 8 * kCacheLine);
        to[v] = LoadScales(at) * factors_[v];
      }
    });
  }

  BFC_INLINE F32 ZeroPoints(int64_t group, int v) const {
    return Load<float>(p_.zero_point + first_[v] + group * kPanel);
  }

 private:
  // What the stored numbers are multiplied by: the outputs' exponents, and the supergroup's
  // factors.
  BFC_INLINE void ReadFactors(int64_t group) {
    const auto* exponent = reinterpret_cast<const PowerOfTwo*>(p_.exponent);
    BFC_UNROLL for (int v = 0; v < kWidth; ++v) {
      const auto [panel, lane] = outputs_[v];
      factors_[v] =
          exponent ? LoadScales(exponent + panel * p_.exponent_stride + lane) : Splat(1.f);
    }
    factors_end_ = INT64_MAX;
    if (!from_.block.data) return;
    // A group size that goes with supergroups is a power of two.
    const int shift = __builtin_ctz(kSupergroup) - __builtin_ctzll(p_.group_size);
    factors_end_ = ((group >> shift) + 1) << shift;
    for (int v = 0; v < kWidth; ++v) {
      const auto [panel, lane] = outputs_[v];
      factors_[v] *=
          BlockFactors(from_.block, (panel * p_.supergroups + (group >> shift)) * kPanel + lane);
    }
  }

  const QuantizedProduct& p_;
  const PerGroup& from_;
  const Scales values_;
  const Outputs (&outputs_)[kWidth];
  int64_t first_[kWidth], factors_end_ = 0;
  F32 factors_[kWidth] = {};
};

// Follows which groups a block lies in, without a division for each. A block has one group, or with
// `IsSplit` one for each half.
struct GroupCursor {
  int64_t size, group, left;

  static BFC_INLINE bool IsSplit(const QuantizedProduct& p) { return p.group_size < kBlock; }
  static BFC_INLINE GroupCursor At(const QuantizedProduct& p, int64_t k) {
    return {p.group_size, k / p.group_size, p.group_size - k % p.group_size};
  }
  BFC_INLINE void Next() {
    if ((left -= kBlock) <= 0) group += 1 + (left < 0), left = size;
  }
  // The group of the block's second half. Where that is all padding and has none, any will do.
  BFC_INLINE int64_t Last(int64_t groups) const { return Min(group + (size < kBlock), groups - 1); }
};

}  // namespace bfc::cpu::BFC_ISA
