// Finds the panels of quantized weights, and dequantizes them; see docs/formats.md.

#pragma once

#include "cpu/kernels/number_kinds.h"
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

// Writes the weights of `blocks` blocks from `k` on, for the vector of outputs from `n` on. Each k
// is one vector, and they lie `stride` vectors apart.
template <class Packed>
__attribute__((noinline)) void Dequantize(const QuantizedProduct& p, int64_t matrix, uint64_t n,
                                          int64_t k, int64_t blocks, F32* to, int64_t stride) {
  constexpr int kRun = 8;  // blocks whose scales are decoded together
  const int64_t panel = PanelOf(p, matrix, n), lane = n % kPanel;
  const uint32_t* codes = WordsAt(p, panel, k) + lane;
  const Table table(p.table);
  GroupCursor at = GroupCursor::At(p, k);
  GroupBuffer<2 * kRun> buffer;
  for (; blocks > 0; blocks -= kRun) {
    const int64_t first = at.group, count = Min(kRun, blocks);
    const GroupNumbers numbers = buffer.Read(p, panel, first, count << GroupCursor::IsSplit(p));
    for (int64_t block = 0; block < count; ++block, at.Next(), codes += Packed::kWords * kPanel) {
      const auto run = [&](auto is_shifted) BFC_INLINE_LAMBDA {
        F32 scale, zero = {}, offset = {};
        const auto read = [&](int64_t group) BFC_INLINE_LAMBDA {
          const int64_t i = (group - first) * kPanel + lane;
          scale = Load<float>(numbers.scale + i);
          if (is_shifted && numbers.zero) zero = Load<float>(numbers.zero + i);
          if (is_shifted && numbers.offset) offset = Load<float>(numbers.offset + i);
        };
        read(at.group);
        for (int part = 0; part < kBlockSteps; part += Packed::kPeriod) {
          const auto words = [&](int word) {
            return Load<uint32_t>(codes + (part * Packed::kBits / 8 + word) * kPanel);
          };
          ForSteps<0, Packed::kPeriod>([&](auto step) BFC_INLINE_LAMBDA {
            if (step == 4 % Packed::kPeriod && part + step == 4) read(at.Last(p.scale_groups));
            F32 values[4];
            BFC_UNROLL for (int i = 0; i < 4; ++i) {
              values[i] = Packed::template Float<step>(words, i, table);
            }
            BFC_UNROLL for (const F32& value : values) {
              *to = is_shifted ? Madd(value - zero, scale, offset) : value * scale;
              to += stride;
            }
          });
        }
      };
      numbers.zero || numbers.offset ? run(std::true_type{}) : run(std::false_type{});
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA
