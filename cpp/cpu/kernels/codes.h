// Unpacks quantized codes. Every function here follows from a packing's fields in cpp/formats/, and
// with constant steps compiles to the few shifts and masks that those call for.

#pragma once

#include "cpu/kernels/simd.h"

namespace bfc::cpu::BFC_ISA {

constexpr int kFloatLanes = kLanes<float>;
constexpr uint32_t kEachByte = 0x01010101;

// A table in the forms that lookups take.
struct Table {
  U32 bytes;   // repeated in every 16 bytes
  F32 floats;  // only where a vector holds all 16

  explicit BFC_INLINE Table(const int8_t* values) {
    int8_t repeated[kVectorBytes];
    for (int i = 0; i < kVectorBytes; i += 16) __builtin_memcpy(repeated + i, values, 16);
    bytes = LoadBits<U32>(repeated);
    floats = Load<float>(values);
  }
};

// In each function, `words(i)` loads word i of the block for a vector of outputs.
template <int kNumber>
struct Codes {
  static constexpr Packing kPacking = kPackings[kNumber];
  static constexpr int kBits = kPacking.bits, kWords = kBits;  // in a block
  static constexpr int kBlockBytes = kWords * kPanel * sizeof(uint32_t);
  static constexpr int kHalfRange = 1 << (kBits - 1);
  static constexpr bool kIsIndex = kPacking.meaning == Meaning::kIndex;
  static constexpr bool kIsSigned = kPacking.meaning == Meaning::kTwosComplement;

  // After this many steps the fields repeat, in later words. A loop need unroll no more.
  static constexpr int kPeriod = [] {
    for (int period = 1;; period *= 2) {
      bool repeats = true;
      for (int step = period; step < kBlockSteps; ++step) {
        for (int i = 0; i < 3; ++i) {
          const Field now = kPacking.steps[step][i], before = kPacking.steps[step - period][i];
          repeats &= now.width == before.width && now.shift == before.shift &&
                     (!now.width || 8 * (now.word - before.word) == period * kBits);
        }
      }
      if (repeats) return period;
    }
  }();

  // Flipping a signed code's top bit adds kHalfRange. Doing so to a whole word serves all its
  // steps.
  static constexpr uint32_t TopBits(int word) {
    uint32_t bits = 0;
    for (const auto& fields : kPacking.steps) {
      int low = 0;
      for (const Field& field : fields) {
        low += field.width;
        if (field.width && field.word == word && low == kBits) {
          bits |= kEachByte << (field.shift + field.width - 1);
        }
      }
    }
    return kIsSigned ? bits : 0;
  }

  // A step's codes plus kHalfRange, or its indices, a byte each.
  template <int kStep, int kField = 0, int kLow = 0, class Words>
  static BFC_INLINE U32 Unsigned(Words words) {
    constexpr Field kAt = kPacking.steps[kStep][kField];
    constexpr uint32_t kFlip = TopBits(kAt.word),
                       kMask = ((1 << kAt.width) - 1) * kEachByte << kLow;
    const U32 word = words(kAt.word) ^ kFlip;
    const U32 bits = (word >> Max(kAt.shift - kLow, 0) << Max(kLow - kAt.shift, 0)) & kMask;
    if constexpr (kLow + kAt.width == kBits) {
      return bits;
    } else {
      return bits | Unsigned<kStep, kField + 1, kLow + kAt.width>(words);
    }
  }

  // A step's values, an int8 each.
  template <int kStep, class Words>
  static BFC_INLINE U32 Values(Words words, const Table& table) {
    if constexpr (kIsIndex) {
      return LookUpBytes(table.bytes, Unsigned<kStep>(words));
    } else if constexpr (kIsSigned && kBits == 8) {
      return words(kPacking.steps[kStep][0].word);
    } else {
      return U32(U8(Unsigned<kStep>(words)) - uint8_t{kHalfRange});
    }
  }

  // The value at the i-th k of a step.
  template <int kStep, class Words>
  static BFC_INLINE F32 Float(Words words, int i, const Table& table) {
    constexpr Field kAt = kPacking.steps[kStep][0];
    if constexpr (kIsSigned && kAt.width == kBits) {
      return SignedField<kBits>(words(kAt.word), 8 * i + kAt.shift);
    } else if constexpr (kIsIndex && kAt.width == kBits && kFloatLanes == 16) {
      return LookUpFloats(table.floats, words(kAt.word) >> (8 * i + kAt.shift));
    } else if constexpr (kIsIndex) {
      return SignedField<8>(Values<kStep>(words, table), 8 * i);
    } else if constexpr (kAt.width == kBits) {
      return BiasedField<kBits>(words(kAt.word), 8 * i + kAt.shift);
    } else {
      return BiasedField<kBits>(Unsigned<kStep>(words), 8 * i);
    }
  }
};

// Calls `visit(step)` for the steps from kFirst to kEnd, each as a compile-time constant.
template <int kFirst, int kEnd, class Visit>
BFC_INLINE void ForSteps(Visit visit) {
  if constexpr (kFirst < kEnd) {
    visit(std::integral_constant<int, kFirst>{});
    ForSteps<kFirst + 1, kEnd>(visit);
  }
}

template <class Use>
BFC_INLINE void WithPacking(int number, Use use) {
  WithConstant<kPackingCount>(number + 1, [&](auto place) { use(Codes<place - 1>{}); });
}

using ByteCodes = Codes<kBytePacking>;
using NibbleCodes = Codes<kNibblePacking>;

// Rewrites one block of one panel as 8-bit codes. With many rows that costs nothing to speak of,
// and lets the kernels for 8 bits serve every packing.
template <class Packed>
void WidenBlock(const uint32_t* from, const Table& table, uint32_t* to) {
  BFC_UNROLL for (int lane = 0; lane < kPanel; lane += kFloatLanes) {
    const auto words = [=](int word) { return Load<uint32_t>(from + word * kPanel + lane); };
    ForSteps<0, kBlockSteps>([&](auto step) BFC_INLINE_LAMBDA {
      Store(to + step * kPanel + lane, Packed::template Values<step>(words, table));
    });
  }
}

}  // namespace bfc::cpu::BFC_ISA
