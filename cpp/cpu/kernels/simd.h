// Vector operations that are built the same way on every instruction set's vocabulary.
//
// Everything in this folder is compiled once for each set, in the namespace BFC_ISA. It calls no
// inline function from outside that namespace, the standard library's included: the linker would
// keep one copy for all sets, perhaps with instructions that this CPU lacks.

#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include BFC_ISA_HEADER
#include "cpu/arithmetic.h"
#include "cpu/blocks.h"
#include "cpu/tuning.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define BFC_UNROLL _Pragma("GCC unroll 16")

namespace bfc::cpu::BFC_ISA {

constexpr int kCacheLine = 64;

// The figures of the CPU model that this target is compiled for, which tuning.h explains.
constexpr Tuning kTuning = tuning::BFC_TUNING;
constexpr Tiles kFloatTiles = kTuning.floats, kIntTiles = kTuning.integers;
constexpr int kMemoryStreams = kTuning.memory_streams;
constexpr bool kWeakPrefetcher = kTuning.weak_prefetcher, kLargeL2 = kTuning.large_l2;
BFC_INLINE int L2Lead() { return kLargeL2 ? kCore.l2_lead : 0; }

// For the cases of a switch that the handlers in ffi/ have already refused. Switches list those
// cases and have no default, so that a new type fails to compile until each of them handles it.
[[noreturn]] BFC_INLINE void Refused() { __builtin_trap(); }

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// The signed integers that comparisons of Vector<T> give.
template <class T>
using MaskLane = std::conditional_t<sizeof(T) == 8, int64_t,
                                    std::conditional_t<sizeof(T) == 4, int32_t, int16_t>>;
template <class T>
using Mask = Vector<MaskLane<T>>;

template <class T>
BFC_INLINE Vector<T> Splat(T value) {
  return value - Vector<T>{};  // Unlike adding zero, this keeps -0.0, so the compiler drops it.
}

// Rounds values below 2^22. The sum is so large that a float has no bits left for its fraction.
BFC_INLINE F32 RoundToEven(F32 v) { return (v + 0x1.8p23f) - 0x1.8p23f; }

// Takes an integer, because the address may lie beyond the array.
template <bool kToL2 = false>
BFC_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kToL2 ? 2 : 3);
}
BFC_INLINE uintptr_t Address(const void* p) { return reinterpret_cast<uintptr_t>(p); }

// Prefetches a line of a stream of weights, into the cache that suits this CPU.
BFC_INLINE void PrefetchWeights(uintptr_t address) {
  L2Lead() ? Prefetch<true>(address) : Prefetch<false>(address);
}

// Prefetches a stream that is being read at `p`, on a core that needs the help.
BFC_INLINE void KeepAhead(const void* p, int bytes = 2048) {
  if (kWeakPrefetcher) Prefetch(Address(p) + bytes);
}

// Loads kLanes<T> elements of any type that T holds exactly.
template <class T, class Element>
BFC_INLINE Vector<T> Load(const Element* p) {
  if constexpr (std::is_same_v<T, Element>) {
    return LoadBits<Vector<T>>(p);
  } else if constexpr (std::is_same_v<T, float>) {
    return Widen(p);
  } else {
    Element padded[kLanes<float>] = {};
    __builtin_memcpy(padded, p, kLanes<double> * sizeof(Element));
    const F32 narrow = Load<float>(padded);
    return __builtin_convertvector(LoadBits<Vector<float, kVectorBytes / 2>>(&narrow), F64);
  }
}

// The condition keeps Clang from forming a vector of BF16 or F16, which it takes as an error.
template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
BFC_INLINE void Store(T* p, Vector<T> v) {
  StoreBits(p, v);
}
BFC_INLINE void Store(int8_t* p, Bytes v) { StoreBits(p, v); }
BFC_INLINE void Store(F16* p, F32 v) { StoreBits(p, ToF16(v)); }
// v is the result of arithmetic, so a NaN in it is quiet, and stays NaN when cut short.
BFC_INLINE void Store(BF16* p, F32 v) {
  const U32 bits = U32(v), to_nearest_even = 0x7fff + (bits >> 16 & 1);
  StoreBits(p, HighHalves(bits + (to_nearest_even & U32(v == v))));
}

// Whole vectors, and the part of one at the end of a run, behind one interface.
struct Whole {
  template <class T, class Element>
  BFC_INLINE Vector<T> Get(const Element* p) const {
    return Load<T>(p);
  }
  template <class Element, class V>
  BFC_INLINE void Put(Element* p, V v) const {
    Store(p, v);
  }
};
struct Part {
  int64_t count;
  // The lanes beyond `count` are zero.
  template <class T, class Element>
  BFC_INLINE Vector<T> Get(const Element* p) const {
#if defined(BFC_MASKS)
    if constexpr (std::is_same_v<T, Element> && sizeof(T) == 4) {
      return Vector<T>(LoadFirst(p, count));
    }
#endif
    Element padded[kLanes<T>] = {};
    __builtin_memcpy(padded, p, count * sizeof(Element));
    return Load<T>(padded);
  }
  template <class Element, class V>
  BFC_INLINE void Put(Element* p, V v) const {
#if defined(BFC_MASKS)
    if constexpr (sizeof(Element) == 4 && sizeof v == sizeof(U32)) {
      return StoreFirst(p, U32(v), count);
    }
#endif
    Element padded[sizeof v / sizeof v[0]];
    Store(padded, v);
    __builtin_memcpy(p, padded, count * sizeof(Element));
  }
};

// Calls `step(i, lanes)` for each vector of T in a run of `count`, with a Whole or a Part.
template <class T, class Step>
BFC_INLINE void ForVectors(int64_t count, Step step) {
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes<T> <= count; i += kLanes<T>) step(i, Whole{});
  if (i < count) step(i, Part{(count - i) & (kLanes<T> - 1)});
}

// Calls `use` with the input's data as a pointer to its own type. Only a double reads doubles.
template <class T, class Use>
BFC_INLINE void WithElements(Input input, Use use) {
  switch (input.type) {
    case Type::kBF16:
      return use(static_cast<const BF16*>(input.data));
    case Type::kF16:
      return use(static_cast<const F16*>(input.data));
    case Type::kI8:
      return use(static_cast<const int8_t*>(input.data));
    case Type::kF32:
      return use(static_cast<const float*>(input.data));
    case Type::kF64:
      return use(static_cast<const T*>(input.data));
    case Type::kI32:
    case Type::kU8:
      break;
  }
  Refused();
}

// Calls `use` with `value`, from 1 to kMax, as a compile-time constant.
template <int kMax, class Use>
BFC_INLINE void WithConstant(int64_t value, Use use) {
  if constexpr (kMax > 1) {
    if (value < kMax) return WithConstant<kMax - 1>(value, use);
  }
  use(std::integral_constant<int, kMax>{});
}

// Widens `count` elements from `offset` on. `to` is filled with zeros up to a whole vector.
template <class T>
void Convert(Input from, int64_t offset, int64_t count, T* to) {
  WithElements<T>(from, [=](auto* p) {
    ForVectors<T>(count, [=](int64_t i, auto lanes) {
      Store(to + i, lanes.template Get<T>(p + offset + i));
    });
  });
}

// Lane i of the result is lane `Pattern::Source(i, lanes)` of a and b laid end to end.
template <class Pattern, class V, int... kLane>
BFC_INLINE V Shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::Source(kLane, kCount)...);
#else
  constexpr decltype(a == b) kSources = {Pattern::Source(kLane, kCount)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}
template <class Pattern, class V>
BFC_INLINE V Shuffle(V a, V b) {
  return Shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// The even (or odd) runs of kRun lanes, from a and b in turn.
template <int kRun, int kOdd>
struct Runs {
  static constexpr int Source(int i, int lanes) {
    return (i & kRun ? lanes + i - kRun : i) + kOdd * kRun;
  }
};
// Within each kGroup lanes, the first (or last) half of a and b in turn.
template <int kHigh, int kGroup = 4>
struct Zip {
  static constexpr int Source(int i, int lanes) {
    return i % 2 * lanes + i / kGroup * kGroup + i % kGroup / 2 + kGroup / 2 * kHigh;
  }
};
// Each pair of lanes of a, swapped.
struct Neighbours {
  static constexpr int Source(int i, int) { return i ^ 1; }
};
// Each four lanes take one from each quarter of a.
struct Quarters {
  static constexpr int Source(int i, int lanes) { return i % 4 * (lanes / 4) + i / 4; }
};

// Makes four rows of bytes into one run of words, each a column of four bytes. x86 zips within 16
// bytes, so unless the columns are to be kInOrder, they are dealt to the vectors four at a time.
template <bool kInOrder>
BFC_INLINE void InterleaveBytes(U32 (&v)[4]) {
  if constexpr (kInOrder) {
    BFC_UNROLL for (U32& row : v) row = Shuffle<Quarters>(row, row);
  }
  const auto zip = [](auto high, U32 a, U32 b) {
    return U16(Shuffle<Zip<high, 16>>(U8(a), U8(b)));
  };
  const U16 a = zip(std::false_type{}, v[0], v[1]), b = zip(std::false_type{}, v[2], v[3]);
  const U16 c = zip(std::true_type{}, v[0], v[1]), d = zip(std::true_type{}, v[2], v[3]);
  v[0] = U32(Shuffle<Zip<0, 8>>(a, b)), v[1] = U32(Shuffle<Zip<1, 8>>(a, b));
  v[2] = U32(Shuffle<Zip<0, 8>>(c, d)), v[3] = U32(Shuffle<Zip<1, 8>>(c, d));
}

// Transposes a square of vectors. If they have more lanes than that, runs of lanes move as one.
template <int kRun = 1, class V, int kCount>
BFC_INLINE void Transpose(V (&v)[kCount]) {
  constexpr int kCell = sizeof(V) / sizeof v[0][0] / kCount;
  if constexpr (kRun == 1 && sizeof(V) / kCount == 4) {
    // x86 has no one instruction for runs of one lane, but two rounds of zips transpose 4 x 4.
    BFC_UNROLL for (int i = 0; i < kCount; i += 4) {
      const V a = Shuffle<Zip<0>>(v[i], v[i + 2]), b = Shuffle<Zip<0>>(v[i + 1], v[i + 3]);
      const V c = Shuffle<Zip<1>>(v[i], v[i + 2]), d = Shuffle<Zip<1>>(v[i + 1], v[i + 3]);
      v[i] = Shuffle<Zip<0>>(a, b), v[i + 1] = Shuffle<Zip<1>>(a, b);
      v[i + 2] = Shuffle<Zip<0>>(c, d), v[i + 3] = Shuffle<Zip<1>>(c, d);
    }
    Transpose<4>(v);
  } else if constexpr (kRun < kCount) {
    BFC_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & kRun) continue;
      const V a = v[i], b = v[i + kRun];
      v[i] = Shuffle<Runs<kRun * kCell, 0>>(a, b);
      v[i + kRun] = Shuffle<Runs<kRun * kCell, 1>>(a, b);
    }
    Transpose<2 * kRun>(v);
  }
}

// Lane i of the result combines the lanes of v[i], always in the same order.
template <class V, int kCount, int kRun = kCount / 2, class Combine>
BFC_INLINE V CombineEach(V (&v)[kCount], Combine combine) {
  BFC_UNROLL for (int i = 0; i < kRun; ++i) {
    v[i] = combine(Shuffle<Runs<kRun, 0>>(v[i], v[i + kRun]),
                   Shuffle<Runs<kRun, 1>>(v[i], v[i + kRun]));
  }
  if constexpr (kRun > 1) return CombineEach<V, kCount, kRun / 2>(v, combine);
  return v[0];
}
template <class V, int kCount>
BFC_INLINE V SumEach(V (&v)[kCount]) {
  return CombineEach(v, [](V a, V b) BFC_INLINE_LAMBDA { return a + b; });
}

// Combines all the lanes of v.
template <int kRun = 1, class V, class Combine>
BFC_INLINE auto Reduce(V v, Combine combine) {
  if constexpr (kRun * sizeof v[0] < sizeof v) {
    return Reduce<2 * kRun>(combine(v, Shuffle<Runs<kRun, 1>>(v, v)), combine);
  } else {
    return +v[0];
  }
}
template <class V>
BFC_INLINE auto SumLanes(V v) {
  return Reduce(v, [](V a, V b) { return a + b; });
}

// Zeroes all but the first `count` lanes. Unlike a multiplication, this also removes NaN.
template <class T>
BFC_INLINE Vector<T> KeepFirst(Vector<T> v, int64_t count) {
  Mask<T> lane;
  _Pragma("GCC unroll 32") for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return Vector<T>(Mask<T>(v) & (lane < static_cast<MaskLane<T>>(count)));
}

}  // namespace bfc::cpu::BFC_ISA
