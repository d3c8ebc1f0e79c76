// Very many very small products. Blocks would cost more to set up than to compute, so these run
// over a chunk of groups at a time, with one epilogue for the chunk.

#include "cpu/kernels/activations.h"

namespace bfc::cpu::BFC_ISA {
namespace {

// The kernels read and write whole vectors, and whole vectors of rows, past the end of a matrix.
// What they compute there is overwritten or never stored.
template <class T>
struct Chunk {
  int64_t groups, rows, depth, columns;
  const T* x;
  const T* w;
  int64_t x_step, w_step;  // from one group to the next; zero for a shared side
  T* out;
};

// With the sizes known, the compiler unrolls a product and vectorizes it, within or across groups.
template <int kRows, int kDepth, int kColumns, bool kTransposed, class T>
void FixedProducts(const T* __restrict x, const T* __restrict w, int64_t w_step, int64_t groups,
                   T* __restrict out) {
  for (int64_t g = 0; g < groups; ++g, x += kRows * kDepth, w += w_step, out += kRows * kColumns) {
    Prefetch(Address(w) + 1024);
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      BFC_UNROLL for (int c = 0; c < kColumns; ++c) {
        T sum = 0;
        BFC_UNROLL for (int k = 0; k < kDepth; ++k) {
          const T term = x[r * kDepth + k] * w[kTransposed ? c * kDepth + k : k * kColumns + c];
          sum = k ? sum + term : term;
        }
        out[r * kColumns + c] = sum;
      }
    }
  }
}

// The sizes that get such code are a square matrix times a vector, and the two gradients of that.
template <int kSize, class T>
bool TryFixed(const Chunk<T>& c, bool transposed) {
  if (c.columns != kSize || c.x_step == 0) return false;
  if (c.rows == 1 && c.depth == kSize) {
    (transposed ? FixedProducts<1, kSize, kSize, true, T>
                : FixedProducts<1, kSize, kSize, false, T>)(c.x, c.w, c.w_step, c.groups, c.out);
  } else if (c.rows == kSize && c.depth == 1) {
    FixedProducts<kSize, 1, kSize, false>(c.x, c.w, c.w_step, c.groups, c.out);
  } else {
    return false;
  }
  return true;
}

// A vector of results from [columns, depth] weights, starting at their column.
template <class T>
BFC_INLINE Vector<T> Dots(const T* x, const T* w, int64_t depth) {
  Vector<T> sums[kLanes<T>];
  BFC_UNROLL for (int i = 0; i < kLanes<T>; ++i) sums[i] = Vector<T>{};
  int64_t k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) {
    const Vector<T> value = Load<T>(x + k);
    BFC_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      sums[i] = Madd(Load<T>(w + i * depth + k), value, sums[i]);
    }
  }
  if (k < depth) {
    const Vector<T> value = Load<T>(x + k);
    BFC_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
      sums[i] += KeepFirst<T>(Load<T>(w + i * depth + k) * value, depth - k);
    }
  }
  return SumEach(sums);
}

// The same from [depth, columns] weights.
template <class T>
BFC_INLINE Vector<T> Combination(const T* x, const T* w, int64_t depth, int64_t columns) {
  Vector<T> sum = {};
  for (int64_t k = 0; k < depth; ++k) sum = Madd(Load<T>(w + k * columns), Splat(x[k]), sum);
  return sum;
}

template <bool kTransposed, class T>
void AnyProducts(const Chunk<T> c) {
  T* out = c.out;
  for (int64_t g = 0; g < c.groups; ++g) {
    const T* w = c.w + g * c.w_step;
    for (uint64_t i = 0; i < c.w_step * sizeof(T); i += kCacheLine) Prefetch(Address(w) + i + 2048);
    for (int64_t r = 0; r < c.rows; ++r, out += c.columns) {
      const T* x = c.x + g * c.x_step + r * c.depth;
      for (int64_t n = 0; n < c.columns; n += kLanes<T>) {
        Store(out + n, kTransposed ? Dots(x, w + n * c.depth, c.depth)
                                   : Combination(x, w + n, c.depth, c.columns));
      }
    }
  }
}

// Gives `count` of an input's `total` elements as T, with `slack` more readable after them. They
// are copied only if they have another type, or lie too near the input's end.
template <class T>
const T* Readable(Input input, int64_t offset, int64_t count, int64_t slack, int64_t total,
                  T* buffer) {
  const Type own = sizeof(T) == 8 ? Type::kF64 : Type::kF32;
  if (input.type == own && offset + count + slack <= total) {
    return static_cast<const T*>(input.data) + offset;
  }
  Convert(input, offset, count, buffer);
  __builtin_memset(buffer + count, 0, slack * sizeof(T));
  return buffer;
}

template <class T>
void Run(const DenseProduct& p, int64_t begin, int64_t end) {
  constexpr int kChunk = 2 * kTinyElements;
  const int64_t x_size = p.rows * p.depth, w_size = p.depth * p.columns,
                out_size = p.rows * p.columns;
  const int64_t most = Min(end - begin, kChunk / Max(x_size, Max(w_size, out_size)));
  const bool transposed = p.transpose_w && p.depth > 1;
  const int64_t w_slack = kLanes<T> * (transposed ? p.depth + 1 : 1);
  alignas(kCacheLine) T x[kChunk + kLanes<T>], w[kChunk + kLanes<T> * (kMaxTinyDepth + 1)];
  alignas(kCacheLine) T out[kChunk + kLanes<T>], bias[kChunk + kLanes<T>];
  LoadBias(p, 0, p.columns, bias);
  const int64_t results = most * out_size + kLanes<T>;
  for (int64_t done = p.columns; done < results; done *= 2) {
    __builtin_memcpy(bias + done, bias, Min(done, results - done) * sizeof(T));
  }

  Chunk<T> c = {0,
                p.rows,
                p.depth,
                p.columns,
                nullptr,
                nullptr,
                p.x_groups > 1 ? x_size : 0,
                p.stack > 1 ? w_size : 0,
                out};
  for (int64_t g = begin; g < end; g += most) {
    c.groups = Min(most, end - g);
    c.x = Readable(p.x, g * c.x_step, Max(c.groups * c.x_step, x_size), kLanes<T>,
                   p.x_groups * x_size, x);
    c.w =
        Readable(p.w, g * c.w_step, Max(c.groups * c.w_step, w_size), w_slack, p.stack * w_size, w);
    if (!TryFixed<2>(c, transposed) && !TryFixed<3>(c, transposed) && !TryFixed<4>(c, transposed)) {
      transposed ? AnyProducts<true>(c) : AnyProducts<false>(c);
    }
    StoreResults(p, out, bias, c.groups * out_size, g * out_size);
  }
}

}  // namespace

void TinyProducts(const DenseProduct& p, int64_t begin, int64_t end) {
  p.out.type == Type::kF64 ? Run<double>(p, begin, end) : Run<float>(p, begin, end);
}

}  // namespace bfc::cpu::BFC_ISA
