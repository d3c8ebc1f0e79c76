// Turns stored scales and offsets into floats. No kernel is compiled for a type of scale: they are
// decoded here, outside the inner loops.

#pragma once

#include "cpu/kernels/codes.h"

namespace bfc::cpu::BFC_ISA {

struct PowerOfTwo {
  uint8_t exponent;
};

// A byte is the exponent field of a float32, except that 255 is NaN and not infinity.
BFC_INLINE F32 LoadScales(const PowerOfTwo* p) {
  const U32 exponent =
      U32(__builtin_convertvector(Load<float>(reinterpret_cast<const int8_t*>(p)), I32)) & 0xff;
  return F32(exponent << 23 | (exponent + 1) >> 8 << 22);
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

// Writes `count` groups of one panel, from group `first` on, as `[group][kPanel]`. It also starts
// to fetch as many again, which are the next that a kernel needs.
inline __attribute__((noinline)) void DecodeGroups(const QuantizedProduct& p, const PerGroup& from,
                                                   int64_t panel, int64_t first, int64_t count,
                                                   float* to) {
  constexpr int kVectors = kPanel / kFloatLanes;
  F32 output[kVectors];
  const auto* exponent = reinterpret_cast<const PowerOfTwo*>(p.exponent);
  BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
    output[v] =
        exponent ? LoadScales(exponent + panel * p.exponent_stride + v * kFloatLanes) : Splat(1.0f);
  }
  // A group size that goes with supergroups is a power of two.
  const int shift = from.block.data ? __builtin_ctzll(kSupergroup / p.group_size) : 62;
  for (int64_t group = first, last; group < first + count; group = last) {
    F32 factor[kVectors];
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) factor[v] = output[v];
    if (from.block.data) {
      WithScales(from.block, [&](auto* blocks) {
        blocks += (panel * p.supergroups + (group >> shift)) * kPanel;
        Prefetch(Address(blocks + 8 * kPanel));
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          factor[v] *= LoadScales(blocks + v * kFloatLanes);
        }
      });
    }
    last = Min(((group >> shift) + 1) << shift, first + count);
    WithScales(from.values, [&](auto* values) {
      values += (panel * p.scale_groups + group) * kPanel;
      for (int64_t i = group; i < last; ++i, values += kPanel, to += kPanel) {
        Prefetch(Address(values + count * kPanel));
        BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
          Store(to + v * kFloatLanes, LoadScales(values + v * kFloatLanes) * factor[v]);
        }
      }
    });
  }
}

// The numbers of a run of one panel's groups, each as `[group][kPanel]`.
struct GroupNumbers {
  const float* scale;
  const float* offset;  // or null
  const int8_t* zero;   // or null
};

// Room for those of them that are not stored in that form.
template <int kGroups>
struct GroupBuffer {
  alignas(kCacheLine) float scale[kGroups * kPanel];
  alignas(kCacheLine) float offset[kGroups * kPanel];

  // `count` may reach past the last group.
  BFC_INLINE GroupNumbers Read(const QuantizedProduct& p, int64_t panel, int64_t first,
                               int64_t count) {
    const int64_t at = (panel * p.scale_groups + first) * kPanel;
    const int64_t present = Min(count, p.scale_groups - first);
    GroupNumbers numbers = {scale, nullptr, p.zero_point ? p.zero_point + at : nullptr};
    if (p.scale.values.type == ScaleType::kF32 && !p.exponent && !p.scale.block.data) {
      numbers.scale = static_cast<const float*>(p.scale.values.data) + at;
    } else {
      DecodeGroups(p, p.scale, panel, first, present, scale);
    }
    if (!p.offset.values.data) return numbers;
    DecodeGroups(p, p.offset, panel, first, present, offset);
    for (int64_t i = 0; p.value_bias != 0 && i < present * kPanel; i += kFloatLanes) {
      Store(offset + i,
            Madd(Load<float>(numbers.scale + i), Splat(p.value_bias), Load<float>(offset + i)));
    }
    numbers.offset = offset;
    return numbers;
  }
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
