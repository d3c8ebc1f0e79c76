// Interprets a row program on one tile. Each instruction makes a pass over the whole tile, which
// repays its dispatch, and the tile is small enough that the registers stay in L1.

#include "row_program.h"

#include "cpu/kernels/functions.h"

namespace bfc::cpu::BFC_ISA {
namespace {

constexpr int kCount = kLanes<float>;

// A value that is the same along a row takes one vector for it, with a `step` of zero. One that is
// the same in every row has a `stride` of zero. So a norm's square root is taken once for a row.
struct Register {
  const float* data;
  int64_t stride, step;
};

struct EveryOther {
  // The second vector starts one element early, so that nothing past the last element is read.
  static constexpr int Source(int i, int lanes) { return 2 * i + (2 * i >= lanes); }
};

template <class Element>
BFC_INLINE F32 LoadWords(const Element* p) {
  if constexpr (sizeof(Element) == 4) {
    return LoadBits<F32>(p);
  } else if constexpr (sizeof(Element) == 2) {
    return Widen(p);
  } else {
    const I32 words = __builtin_convertvector(Widen(reinterpret_cast<const int8_t*>(p)), I32);
    return F32(std::is_signed_v<Element> ? words : words & 0xff);
  }
}

template <class Element>
BFC_INLINE void StoreWords(Element* p, F32 words) {
  if constexpr (sizeof(Element) == 4) {
    StoreBits(p, words);
  } else if constexpr (sizeof(Element) == 2) {
    Store(p, words);
  } else {
    StoreBits(p, LowBytes(U32(words)));
  }
}

BFC_INLINE F32 RoundedToF16(F32 x) {
  F16 narrow[kCount];
  Store(narrow, x);
  return Widen(narrow);
}

// A NaN is made quiet, since its payload may lie in the bits that are cut.
BFC_INLINE F32 RoundedToBF16(F32 x) {
  const U32 bits = U32(x);
  return F32((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 1 << 22) & 0xffff0000);
}

// As in XLA, NaN wins, and -0 is the smaller zero.
BFC_INLINE F32 Larger(F32 a, F32 b) {
  return a == b ? F32(U32(a) & U32(b)) : ((a > b) | (a != a)) ? a : b;
}
BFC_INLINE F32 Smaller(F32 a, F32 b) {
  return a == b ? F32(U32(a) | U32(b)) : ((a < b) | (a != a)) ? a : b;
}
BFC_INLINE I32 Truth(I32 mask) { return mask & 1; }

class Interpreter {
 public:
  Interpreter(const RowProgram& p, const ProgramTile& tile, void* scratch)
      : p_(p), tile_(tile), scratch_(static_cast<float*>(scratch)) {}

  void Run() {
    const int64_t share = tile_.fetches_next ? CeilDiv(ListUpcoming(), p_.length) : 0;
    for (now_ = p_.instructions; now_ < p_.instructions + p_.length; ++now_) {
      if (share) Fetch(share);
      Execute();
    }
  }

 private:
  // An instruction reads one array at a time, so memory would stand still during all the others.
  // Each of them therefore asks for its share of the next tile's lines.
  struct Lines {
    uintptr_t next, end;
  };
  static constexpr int kMostUpcoming = 12;

  int64_t ListUpcoming() {
    int64_t bytes = 0;
    for (const Instruction* i = p_.instructions; i < p_.instructions + p_.length; ++i) {
      if (i->operation != Operation::kLoad && i->operation != Operation::kStore) continue;
      const Access& access = p_.accesses[i->operation == Operation::kLoad ? i->from[0] : i->to];
      const Window window = WindowOf(access);
      const bool is_run = tile_.rows == 1 || window.stride == tile_.columns;
      if (access.type != Type::kF32 || window.step != 1 || !is_run || upcoming_ == kMostUpcoming) {
        continue;
      }
      const int64_t size = tile_.rows * tile_.columns * sizeof(float);
      const uintptr_t next = Address(static_cast<float*>(access.data) + window.offset) + size;
      lines_[upcoming_++] = {next, next + size};
      bytes += size;
    }
    return bytes / kCacheLine;
  }

  void Fetch(int64_t count) {
    while (count > 0 && fetched_ < upcoming_) {
      auto [next, end] = lines_[fetched_];
      for (; count > 0 && next < end; --count, next += kCacheLine) Prefetch<true>(next);
      lines_[fetched_].next = next;
      fetched_ += next >= end;
    }
  }

  // The tile's part of an access. Both strides count elements.
  struct Window {
    int64_t offset, stride, step;
  };

  Window WindowOf(const Access& access) const {
    int64_t offset = 0;
    for (int axis = 0; axis < p_.rank; ++axis) offset += tile_.first[axis] * access.strides[axis];
    return {offset, access.strides[p_.rank - 2], access.strides[p_.rank - 1]};
  }

  bool IsLikeRegister(const Access& access) const {
    return (access.type == Type::kF32 || access.type == Type::kI32) &&
           access.strides[p_.rank - 1] == 1 && tile_.columns % kCount == 0;
  }

  struct Result {
    float* data;
    int64_t stride, rows, columns;
  };

  // Gives the instruction's result its place. If it is about to be stored, that is the place.
  Result Write(bool varies_by_row, bool varies_along_row) {
    Result to = {scratch_ + now_->to * tile_.register_words, 0, varies_by_row ? tile_.rows : 1,
                 varies_along_row ? RoundUp(tile_.columns, kCount) : kCount};
    to.stride = varies_by_row ? to.columns : 0;
    const Instruction* next = now_ + 1;
    if (next < p_.instructions + p_.length && next->operation == Operation::kStore &&
        next->from[0] == now_->to && varies_along_row && to.rows == tile_.rows) {
      if (const Access& access = p_.accesses[next->to]; IsLikeRegister(access)) {
        const Window window = WindowOf(access);
        to.data = static_cast<float*>(access.data) + window.offset, to.stride = window.stride;
      }
    }
    registers_[now_->to] = {to.data, to.stride, varies_along_row ? kCount : 0};
    return to;
  }

  template <int kArity, class V = F32, class Function>
  __attribute__((noinline)) void Map(Function function) {
    const Register a = registers_[now_->from[0]], b = registers_[now_->from[Min(1, kArity - 1)]],
                   c = registers_[now_->from[kArity - 1]];
    Result to = Write(a.stride | b.stride | c.stride, a.step | b.step | c.step);
    // Rows that follow each other in every register are one run.
    const auto runs_on = [&](Register r) { return r.stride * kCount == r.step * to.columns; };
    if (to.stride == to.columns && runs_on(a) && runs_on(b) && runs_on(c)) {
      to.columns *= to.rows, to.rows = 1;
    }
    for (int64_t row = 0; row < to.rows; ++row) {
      const float *x = a.data + row * a.stride, *y = b.data + row * b.stride,
                  *z = c.data + row * c.stride;
      float* const out = to.data + row * to.stride;
      _Pragma("GCC unroll 2") for (int64_t i = 0; i < to.columns; i += kCount) {
        if constexpr (kArity == 1) {
          StoreBits(out + i, function(LoadBits<V>(x)));
        } else if constexpr (kArity == 2) {
          StoreBits(out + i, function(LoadBits<V>(x), LoadBits<V>(y)));
        } else {
          StoreBits(out + i, function(LoadBits<V>(x), LoadBits<V>(y), LoadBits<V>(z)));
        }
        x += a.step, y += b.step, z += c.step;
      }
    }
  }

  // Four running results hide the latency of `combine`.
  template <class Combine>
  __attribute__((noinline)) void Fold(float neutral, Combine combine) {
    const Register from = registers_[now_->from[0]];
    const Result to = Write(from.stride, false);
    const int64_t whole = tile_.columns / kCount, rest = tile_.columns % kCount;
    const I32 is_in_row = I32(KeepFirst<float>(F32(I32{} - 1), rest));
    for (int64_t row = 0; row < to.rows; ++row) {
      const float* const x = from.data + row * from.stride;
      const auto load = [=](int64_t vector) { return LoadBits<F32>(x + vector * from.step); };
      F32 runs[4];
      BFC_UNROLL for (F32& run : runs) run = Splat(neutral);
      int64_t i = 0;
      for (; i + 4 <= whole; i += 4) {
        BFC_UNROLL for (int j = 0; j < 4; ++j) runs[j] = combine(runs[j], load(i + j));
      }
      for (; i < whole; ++i) runs[0] = combine(runs[0], load(i));
      if (rest) runs[1] = combine(runs[1], is_in_row ? load(whole) : Splat(neutral));
      const F32 lanes = combine(combine(runs[0], runs[1]), combine(runs[2], runs[3]));
      Store(to.data + row * to.stride, Splat(Reduce(lanes, combine)));
    }
  }

  template <class Element>
  __attribute__((noinline)) void Read(const Element* data, Window from) {
    const Result to = Write(from.stride, from.step);
    const int64_t whole = tile_.columns / kCount * kCount;
    // An array that is transposed is read in squares.
    const int64_t squared = from.stride == 1 && from.step > 2 ? to.rows / kCount * kCount : 0;
    for (int64_t row = 0; row < squared; row += kCount) {
      for (int64_t i = 0; i < to.columns; i += kCount) {
        const Element* const x = data + from.offset + row;
        F32 square[kCount];
        BFC_UNROLL for (int j = 0; j < kCount; ++j) {
          square[j] = LoadWords(x + Min(i + j, tile_.columns - 1) * from.step);
        }
        Transpose(square);
        BFC_UNROLL for (int j = 0; j < kCount; ++j) {
          Store(to.data + (row + j) * to.stride + i, square[j]);
        }
      }
    }
    for (int64_t row = squared; row < to.rows; ++row) {
      const Element* const x = data + from.offset + row * from.stride;
      float* const out = to.data + row * to.stride;
      int64_t i = 0;
      if (from.step == 1) {
        for (; i < whole; i += kCount) Store(out + i, LoadWords(x + i));
        if constexpr (sizeof(Element) == 4) {
          if (i < to.columns) Store(out + i, F32(Part{tile_.columns % kCount}.Get<Element>(x + i)));
          continue;
        }
      } else if (from.step == 0 && sizeof(Element) == 4) {
        StoreBits(out, Splat<uint32_t>(LoadBits<uint32_t>(x)));
        continue;
      } else if (from.step == 2) {  // as when the pairs of a rotation are neighbours
        for (; i < whole; i += kCount) {
          Store(out + i,
                Shuffle<EveryOther>(LoadWords(x + 2 * i), LoadWords(x + 2 * i + kCount - 1)));
        }
      }
      for (; i < to.columns; i += kCount) {
        Element gathered[kCount];
        for (int j = 0; j < kCount; ++j) gathered[j] = x[Min(i + j, tile_.columns - 1) * from.step];
        Store(out + i, LoadWords(gathered));
      }
    }
  }

  template <class Element>
  __attribute__((noinline)) void Put(Element* data, Window to) {
    const Register from = registers_[now_->from[0]];
    if (static_cast<const void*>(from.data) == data + to.offset && from.stride == to.stride) return;
    const int64_t columns = to.step ? tile_.columns : 1;
    for (int64_t row = 0; row < tile_.rows; ++row) {
      const float* x = from.data + row * from.stride;
      Element* const out = data + to.offset + row * to.stride;
      int64_t i = 0;
      for (; to.step == 1 && i + kCount <= columns; i += kCount, x += from.step) {
        StoreWords(out + i, LoadBits<F32>(x));
      }
      if constexpr (sizeof(Element) == 4) {
        if (to.step == 1 && i < columns) {
          Part{(columns - i) % kCount}.Put(out + i, LoadBits<U32>(x));
          continue;
        }
      }
      for (; i < columns; i += kCount, x += from.step) {
        Element spread[kCount];
        StoreWords(spread, LoadBits<F32>(x));
        for (int j = 0; j < Min(kCount, columns - i); ++j) out[(i + j) * to.step] = spread[j];
      }
    }
  }

  template <class Use>
  BFC_INLINE void WithAccess(const Access& access, Use use) {
    const Window window = WindowOf(access);
    switch (access.type) {
      case Type::kF32:
      case Type::kI32:
        return use(static_cast<uint32_t*>(access.data), window);
      case Type::kBF16:
        return use(static_cast<BF16*>(access.data), window);
      case Type::kF16:
        return use(static_cast<F16*>(access.data), window);
      case Type::kI8:
        return use(static_cast<int8_t*>(access.data), window);
      case Type::kU8:
        return use(static_cast<uint8_t*>(access.data), window);
      case Type::kF64:
        Refused();
    }
  }

  void Load(const Access& access) {
    if (!IsLikeRegister(access)) {
      return WithAccess(access, [this](auto* data, Window window) { Read(data, window); });
    }
    const Window window = WindowOf(access);
    registers_[now_->to] = {static_cast<float*>(access.data) + window.offset, window.stride,
                            kCount};
  }

  void Execute() {
    switch (now_->operation) {
      case Operation::kConstant:
        return StoreBits(Write(false, false).data, Splat<uint32_t>(now_->from[0]));
      case Operation::kLoad:
        return Load(p_.accesses[now_->from[0]]);
      case Operation::kStore:
        return WithAccess(p_.accesses[now_->to], [this](auto* data, Window to) { Put(data, to); });
      case Operation::kSum:
        return Fold(0, [](F32 a, F32 b) { return a + b; });
      case Operation::kLargest:
        return Fold(-__builtin_inff(), [](F32 a, F32 b) { return Larger(a, b); });
      case Operation::kRoundToBF16:
        return Map<1>([](F32 x) { return RoundedToBF16(x); });
      case Operation::kRoundToF16:
        return Map<1>([](F32 x) { return RoundedToF16(x); });
      case Operation::kIntToFloat:
        return Map<1, I32>([](I32 x) { return __builtin_convertvector(x, F32); });
      case Operation::kSqrt:
        return Map<1>([](F32 x) { return Sqrt(x); });
      case Operation::kRsqrt:
        return Map<1>([](F32 x) { return 1 / Sqrt(x); });
      case Operation::kExp:
        return Map<1>([](F32 x) { return FullExp(x); });
      case Operation::kLogistic:
        return Map<1>([](F32 x) { return Logistic(x); });
      case Operation::kTanh:
        return Map<1>([](F32 x) { return Tanh(x); });
      case Operation::kErf:
        return Map<1>([](F32 x) { return Erf(x); });
      case Operation::kErfc:
        return Map<1>([](F32 x) { return Erfc(x); });
      case Operation::kLog:
        return Map<1>([](F32 x) { return Log(x); });
      case Operation::kLog1p:
        return Map<1>([](F32 x) { return Log1p(x); });
      case Operation::kExpm1:
        return Map<1>([](F32 x) { return Expm1(x); });
      case Operation::kSin:
        return Map<1>([](F32 x) { return Sine<0>(x); });
      case Operation::kCos:
        return Map<1>([](F32 x) { return Sine<1>(x); });
      case Operation::kFloor:
        return Map<1>([](F32 x) { return Floor(x); });
      case Operation::kAdd:
        return Map<2>([](F32 a, F32 b) { return a + b; });
      case Operation::kSubtract:
        return Map<2>([](F32 a, F32 b) { return a - b; });
      case Operation::kMultiply:
        return Map<2>([](F32 a, F32 b) { return a * b; });
      case Operation::kDivide:
        return Map<2>([](F32 a, F32 b) { return a / b; });
      case Operation::kPower:
        return Map<2>([](F32 a, F32 b) {
          return EachLane([](float x, float y) { return __builtin_powf(x, y); }, a, b);
        });
      case Operation::kMax:
        return Map<2>([](F32 a, F32 b) { return Larger(a, b); });
      case Operation::kMin:
        return Map<2>([](F32 a, F32 b) { return Smaller(a, b); });
      case Operation::kLess:
        return Map<2>([](F32 a, F32 b) { return Truth(a < b); });
      case Operation::kLessOrEqual:
        return Map<2>([](F32 a, F32 b) { return Truth(a <= b); });
      case Operation::kEqual:
        return Map<2>([](F32 a, F32 b) { return Truth(a == b); });
      case Operation::kIntAdd:
        return Map<2, U32>([](U32 a, U32 b) { return a + b; });
      case Operation::kIntSubtract:
        return Map<2, U32>([](U32 a, U32 b) { return a - b; });
      case Operation::kIntMultiply:
        return Map<2, U32>([](U32 a, U32 b) { return a * b; });
      case Operation::kIntMax:
        return Map<2, I32>([](I32 a, I32 b) { return a > b ? a : b; });
      case Operation::kIntMin:
        return Map<2, I32>([](I32 a, I32 b) { return a < b ? a : b; });
      case Operation::kIntLess:
        return Map<2, I32>([](I32 a, I32 b) { return Truth(a < b); });
      case Operation::kIntLessOrEqual:
        return Map<2, I32>([](I32 a, I32 b) { return Truth(a <= b); });
      case Operation::kIntEqual:
        return Map<2, I32>([](I32 a, I32 b) { return Truth(a == b); });
      case Operation::kAnd:
        return Map<2, U32>([](U32 a, U32 b) { return a & b; });
      case Operation::kOr:
        return Map<2, U32>([](U32 a, U32 b) { return a | b; });
      case Operation::kXor:
        return Map<2, U32>([](U32 a, U32 b) { return a ^ b; });
      case Operation::kSelect:
        return Map<3, U32>([](U32 which, U32 no, U32 yes) { return which == 0 ? no : yes; });
      case Operation::kMultiplyAdd:
        return Map<3>([](F32 a, F32 b, F32 c) { return Madd(a, b, c); });
    }
  }

  const RowProgram& p_;
  const ProgramTile& tile_;
  float* const scratch_;
  const Instruction* now_ = nullptr;
  Register registers_[kMaxRegisters];
  Lines lines_[kMostUpcoming];
  int upcoming_ = 0, fetched_ = 0;
};

}  // namespace

void RunRowTile(const RowProgram& p, const ProgramTile& tile, void* scratch) {
  Interpreter(p, tile, scratch).Run();
}

}  // namespace bfc::cpu::BFC_ISA
