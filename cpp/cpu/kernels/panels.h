// Finds the panels of quantized weights, and dequantizes them; see docs/formats.md.

#pragma once

#include "cpu/kernels/outer_product.h"
#include "cpu/kernels/scales.h"

namespace bfc::cpu::BFC_ISA {

// The position in the stack of the panel that holds output `n`. Outputs beyond the last panel
// repeat it. Their sums are never stored.
BFC_INLINE int64_t PanelOf(const QuantizedProduct& p, int64_t matrix, uint64_t n) {
  return matrix * p.panels + Min(n / kPanel, p.panels - 1);
}

// A panel's words, from those of the block at `k` on.
BFC_INLINE const uint32_t* WordsAt(const QuantizedProduct& p, int64_t panel, uint64_t k) {
  return static_cast<const uint32_t*>(p.w.data) + (panel * p.words + k / kBlock * p.bits) * kPanel;
}

// The lines that hold `count` k from `k` on, in `panels` panels from column `n` on.
inline Upcoming CodeLines(const QuantizedProduct& p, int64_t matrix, int64_t n, int panels,
                          int64_t k, int64_t count) {
  constexpr int64_t kWordBytes = kPanel * sizeof(uint32_t);
  return {Address(WordsAt(p, PanelOf(p, matrix, n), k)), p.words * kWordBytes, panels,
          CeilDiv(count, kBlock) * p.bits * kWordBytes};
}

inline void PrefetchScales(const QuantizedProduct& p, int64_t panel, int64_t k, int64_t depth) {
  WithScales(p.scale.values, [&](auto* scales) {
    const uintptr_t first = Address(scales + (panel * p.scale_groups + k / p.group_size) * kPanel);
    const int64_t bytes = CeilDiv(depth, p.group_size) * kPanel * sizeof *scales;
    for (int64_t i = 0; i < bytes; i += kCacheLine) Prefetch(first + i);
  });
}

// Writes the weights of `blocks` blocks from `k` on, for the vector of outputs from `n` on. Each k
// is one vector, and they lie `stride` vectors apart.
template <class Packed>
__attribute__((noinline)) void Dequantize(const QuantizedProduct& p, int64_t matrix, uint64_t n,
                                          int64_t k, int64_t blocks, F32* to, int64_t stride) {
  const Outputs outputs[] = {{PanelOf(p, matrix, n), static_cast<int64_t>(n % kPanel)}};
  const uint32_t* codes = WordsAt(p, outputs[0].panel, k) + outputs[0].lane;
  const Table table(p.table);
  GroupReader<1> scales(p, p.scale, outputs), offsets(p, p.offset, outputs);
  const auto run = [&](auto is_shifted) BFC_INLINE_LAMBDA {
    F32 scale[1] = {}, offset[1] = {}, zero = Splat(-p.value_bias);
    const auto read = [&](int64_t group) BFC_INLINE_LAMBDA {
      scales.Read(group, scale);
      if (is_shifted && p.zero_point) zero = scales.ZeroPoints(group, 0);
      if (is_shifted && p.offset.values.data) offsets.Read(group, offset);
    };
    for (GroupCursor at = GroupCursor::At(p, k); blocks > 0; --blocks, at.Next()) {
      read(at.group);
      for (int part = 0; part < kBlockSteps; part += Packed::kPeriod) {
        const auto words = [&](int word) { return Load<uint32_t>(codes + word * kPanel); };
        ForSteps<0, Packed::kPeriod>([&](auto step) BFC_INLINE_LAMBDA {
          if (step == 4 % Packed::kPeriod && part + step == 4 && GroupCursor::IsSplit(p)) {
            read(at.Last(p.scale_groups));
          }
          F32 values[4];
          BFC_UNROLL for (int i = 0; i < 4; ++i) {
            values[i] = Packed::template Float<step>(words, i, table);
          }
          BFC_UNROLL for (const F32& value : values) {
            *to = is_shifted ? Madd(value - zero, scale[0], offset[0]) : value * scale[0];
            to += stride;
          }
        });
        codes += Packed::kPeriod * Packed::kBits / 8 * kPanel;
      }
    }
  };
  p.zero_point || p.offset.values.data ? run(std::true_type{}) : run(std::false_type{});
}

}  // namespace bfc::cpu::BFC_ISA
