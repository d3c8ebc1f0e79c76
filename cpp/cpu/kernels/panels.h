// Reads quantized weights in their packed layout; see docs/formats.md.

#pragma once

#include "cpu/kernels/number_kinds.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kFloatLanes = kLanes<float>;

// One vector of columns of a quantized matrix, walked down K a block at a time.
template <int kBits>
struct PanelVector {
  static constexpr int kWords = kBlock * kBits / 32, kCodes = 32 / kBits;  // in a block; in a word
  static constexpr int kBlockBytes = kWords * kPanel * sizeof(uint32_t);

  const uint32_t* codes;
  int64_t groups;  // where its scales and zero points start

  // Columns beyond the last panel repeat it. Their sums are never stored.
  static BFC_INLINE PanelVector At(const QuantizedProduct& p, int64_t matrix, uint64_t n) {
    const int64_t panel = matrix * p.panels + Min(n / kPanel, p.panels - 1), lane = n % kPanel;
    return {static_cast<const uint32_t*>(p.w.data) + panel * p.words * kPanel + lane,
            panel * p.scale_groups * kPanel + lane};
  }

  BFC_INLINE U32 Words(int64_t block, int word) const {
    return Load<uint32_t>(codes + (block * kWords + word) * kPanel);
  }
  BFC_INLINE F32 Scale(const float* scale, int64_t group) const {
    return Load<float>(scale + groups + group * kPanel);
  }
  BFC_INLINE F32 Zero(const int8_t* zero_point, int64_t group) const {
    return zero_point ? Load<float>(zero_point + groups + group * kPanel) : F32{};
  }

  // Calls `put(k, weights)` for each k of a block.
  template <class Put>
  BFC_INLINE void Dequantize(const QuantizedProduct& p, int64_t block, int64_t group,
                             Put put) const {
    const F32 scale = Scale(p.scale, group), zero = Zero(p.zero_point, group);
    const auto run = [&](auto subtract) __attribute__((always_inline)) {
      for (int word = 0; word < kWords; ++word) {
        const U32 words = Words(block, word);
        BFC_UNROLL for (int i = 0; i < kCodes; ++i) {
          const F32 code = Code<kBits>(words, i);
          put(word * kCodes + i, (subtract ? code - zero : code) * scale);
        }
      }
    };
    p.zero_point ? run(std::true_type{}) : run(std::false_type{});
  }
};

// Follows which group a block is in, without a division for each.
struct GroupCursor {
  int64_t size, group, left;

  static BFC_INLINE GroupCursor At(const QuantizedProduct& p, int64_t k) {
    return {p.group_size, k / p.group_size, p.group_size - k % p.group_size};
  }
  BFC_INLINE void Next() {
    if ((left -= kBlock) == 0) left = size, ++group;
  }
};

}  // namespace bfc::cpu::BFC_ISA
