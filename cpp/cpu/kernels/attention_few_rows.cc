// Attention for a few rows of each group, as in decoding. Reading the cache bounds its time, so
// keys and values are multiplied where they lie, with lanes along their width. A tile has a line of
// scores for each row.

#include "cpu/kernels/attention_block.h"

namespace bfc::cpu::BFC_ISA::attention {
namespace {

constexpr int kMostRows = 4;
// With kMostRows, as many sums as fill half of the registers.
constexpr int kMostVectors = kVectorBytes == 64 ? 4 : 2;

// Up to kMostRows rows of one group, and one tile of its keys or values. `width` is whole vectors.
struct Operands {
  const void* cache;
  int64_t cache_stride, keys, width;
  float* wide;  // the rows' queries, or their sums
  int64_t wide_stride;
  float* tile;
  const float* kept;  // the share of each row's sums that the new largest score leaves
  // As many bytes are prefetched as are read, so far from them. Zero fetches nothing new.
  int64_t ahead;
};

template <class Element>
BFC_INLINE F32 LoadAndPrefetch(const Element* p, int64_t ahead, bool starts_line) {
  if (starts_line) Prefetch<true>(Address(p) + ahead);
  return Load<float>(p);
}

// There are as many sums as lanes, so that one SumEach finishes them all.
template <int kRows, class Element>
void Scores(const Operands& given) {
  const Operands o = given;
  constexpr int kKeys = kFloats / (kRows == 3 ? 4 : kRows);
  for (int64_t first = 0; first < o.keys; first += kKeys) {
    // Keys beyond the last repeat it.
    const Element* keys[kKeys];
    BFC_UNROLL for (int c = 0; c < kKeys; ++c) {
      keys[c] = static_cast<const Element*>(o.cache) + Min(first + c, o.keys - 1) * o.cache_stride;
    }
    F32 sums[kFloats];
    BFC_UNROLL for (F32& sum : sums) sum = F32{};
    for (int64_t i = 0; i < o.width; i += kFloats) {
      F32 queries[kRows];
      BFC_UNROLL for (int r = 0; r < kRows; ++r) {
        queries[r] = Load<float>(o.wide + r * o.wide_stride + i);
      }
      BFC_UNROLL for (int c = 0; c < kKeys; ++c) {
        const F32 key = LoadAndPrefetch(keys[c] + i, o.ahead, true);
        BFC_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r * kKeys + c] = Madd(key, queries[r], sums[r * kKeys + c]);
        }
      }
    }
    float scores[kFloats];
    Store(scores, SumEach(sums));
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      __builtin_memcpy(o.tile + r * kLine + first, scores + r * kKeys, kKeys * sizeof(float));
    }
  }
}

template <int kRows, int kVectors, class Element>
BFC_INLINE void AddColumns(const Operands& o, int64_t column) {
  F32 sums[kRows][kVectors];
  BFC_UNROLL for (auto& row : sums) { BFC_UNROLL for (F32& sum : row) sum = F32{}; }
  const Element* from = static_cast<const Element*>(o.cache) + column;
  for (int64_t key = 0; key < o.keys; ++key, from += o.cache_stride) {
    F32 values[kVectors];
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const bool starts_line = v * kFloats * sizeof(Element) % kCacheLine == 0;
      values[v] = LoadAndPrefetch(from + v * kFloats, o.ahead, starts_line);
    }
    BFC_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 weight = Splat(o.tile[r * kLine + key]);
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          Madd(values[v], weight, sums[r][v]);
    }
  }
  BFC_UNROLL for (int r = 0; r < kRows; ++r) {
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const to = o.wide + r * o.wide_stride + column + v * kFloats;
      Store(to, Madd(Load<float>(to), Splat(o.kept[r]), sums[r][v]));
    }
  }
}

template <int kRows, class Element>
void AddValues(const Operands& given) {
  const Operands o = given;
  int64_t column = 0;
  for (; column + kMostVectors * kFloats <= o.width; column += kMostVectors * kFloats) {
    AddColumns<kRows, kMostVectors, Element>(o, column);
  }
  for (; column < o.width; column += kFloats) AddColumns<kRows, 1, Element>(o, column);
}

using Kernel = void (*)(const Operands&);

template <class Element>
Kernel KernelOf(bool is_scores, int64_t rows) {
  Kernel kernel;
  WithConstant<kMostRows>(rows, [&](auto known) {
    kernel = is_scores ? Scores<known, Element> : AddValues<known, Element>;
  });
  return kernel;
}

class FewRows {
 public:
  FewRows(const Attention& p, int64_t count, Arena& arena)
      : p_(p),
        rows_(p, count, arena),
        results_(rows_, arena),
        q_stride_(RoundUp(p.width, kPadding)),
        sums_stride_(RoundUp(p.value_width, kPadding)),
        q_(arena.Take<float>(count * q_stride_)),
        sums_(arena.Take<float>(count * sums_stride_)),
        largest_(arena.Take<float>(count)),
        kept_(arena.Take<float>(count)),
        totals_(arena.Take<float>(count * kFloats)),
        tile_(arena.Take<float>(count * kLine)),
        widened_(arena.Take<float>(kTileKeys * Max(q_stride_, sums_stride_))),
        k_at_(arena.Take<int64_t>(rows_.padded)),
        v_at_(arena.Take<int64_t>(rows_.padded)) {}

  void Run(const Hiding& hiding, const AttentionBlock& block, float* partial) {
    rows_.Start(block.row), results_.Start(rows_);
    rows_.Offsets(p_.q, k_at_);
    WidenLines(p_.q, {0, 0, k_at_, rows_.count, p_.width}, p_.scale, q_, q_stride_);
    rows_.Offsets(p_.k, k_at_), rows_.Offsets(p_.v, v_at_);

    const bool skipped = Pass(hiding, block, block.keys) < p_.keys;
    bool is_trusted = true;
    for (int64_t row = 0; row < rows_.count; ++row) is_trusted &= IsTrusted(hiding, largest_[row]);
    if (!partial && skipped && !is_trusted) Pass({}, block, {0, p_.keys});
    for (int64_t row = 0; row < rows_.count; ++row) {
      const float sum = SumLanes(Load<float>(totals_ + row * kFloats));
      results_.Store(row, sums_ + row * sums_stride_, largest_[row], sum, partial);
    }
  }

 private:
  // Starts from nothing, and returns how many keys it did not skip.
  int64_t Pass(const Hiding& hiding, const AttentionBlock& block, Keys keys) {
    __builtin_memset(sums_, 0, rows_.count * sums_stride_ * sizeof(float));
    __builtin_memset(totals_, 0, rows_.count * kFloats * sizeof(float));
    for (int64_t row = 0; row < rows_.count; ++row) largest_[row] = kNoScore;
    int64_t visited = 0;
    for (int64_t key = keys.begin; key < keys.end; key += kTileKeys) {
      const Window window = {0, rows_.count, key, Min(kTileKeys, keys.end - key)};
      const Sights sights = rows_.Look(hiding, window);
      if (sights.is_hidden) continue;
      visited += window.keys;
      const auto ahead = [&](const Spread& cache, const int64_t* at) {
        if (key + kTileKeys < keys.end) return kTileKeys * cache.key_stride;
        return OffsetOf(p_, cache, block.next_row) - at[0] +
               (block.next_key - key) * cache.key_stride;
      };
      Multiply(true, window, ahead(p_.k, k_at_));
      rows_.Apply(0, p_.score_steps, window, sights, false, tile_);
      for (int64_t row = 0; row < rows_.count; ++row) Weigh(row, window.keys);
      rows_.Apply(p_.score_steps, p_.step_count, window, sights, false, tile_);
      Multiply(false, window, ahead(p_.v, v_at_));
    }
    return visited;
  }

  // Multiplies by the keys, or by the values, for one group after another.
  void Multiply(bool is_scores, const Window& window, int64_t elements_ahead) {
    const Spread& cache = is_scores ? p_.k : p_.v;
    const int64_t width = is_scores ? p_.width : p_.value_width;
    const bool is_in_place = width % kFloats == 0;
    const Type type = is_in_place ? cache.type : Type::kF32;
    const int64_t bytes = type == Type::kF32 ? 4 : 2;
    const auto kernel_of = type == Type::kF32    ? KernelOf<float>
                           : type == Type::kBF16 ? KernelOf<BF16>
                                                 : KernelOf<F16>;
    Operands o;
    o.keys = window.keys, o.width = RoundUp(width, kFloats);
    o.wide_stride = is_scores ? q_stride_ : sums_stride_;
    for (int64_t first = 0; first < rows_.count; first += p_.rows) {
      const int64_t at = (is_scores ? k_at_ : v_at_)[first] + window.key * cache.key_stride;
      if (is_in_place) {
        o.cache = static_cast<const char*>(cache.data) + at * bytes;
        o.cache_stride = cache.key_stride, o.ahead = elements_ahead * bytes;
      } else {
        WidenLines(cache, {at, cache.key_stride, nullptr, o.keys, width}, 1, widened_, o.width);
        o.cache = widened_, o.cache_stride = o.width, o.ahead = 0;
      }
      for (int64_t row = first; row < first + p_.rows; row += kMostRows, o.ahead = 0) {
        o.wide = (is_scores ? q_ : sums_) + row * o.wide_stride;
        o.tile = tile_ + row * kLine, o.kept = kept_ + row;
        kernel_of(is_scores, first + p_.rows - row)(o);
      }
    }
  }

  // Turns a row's scores into weights, relative to the largest so far.
  void Weigh(int64_t row, int64_t keys) {
    float* const line = tile_ + row * kLine;
    for (int64_t key = keys; key % kFloats; ++key) line[key] = -__builtin_inff();
    F32 most = Splat(largest_[row]);
    for (int64_t key = 0; key < keys; key += kFloats) most = Larger(most, Load<float>(line + key));
    const float largest = Reduce(most, Larger);
    const F32 kept = Weight(Splat(largest_[row] - largest));
    F32 total = Load<float>(totals_ + row * kFloats) * kept;
    for (int64_t key = 0; key < keys; key += kFloats) {
      const F32 weights = Weight(Load<float>(line + key) - largest);
      Store(line + key, weights), total += weights;
    }
    Store(totals_ + row * kFloats, total);
    largest_[row] = largest, kept_[row] = kept[0];
  }

  const Attention& p_;
  Rows rows_;
  Results results_;
  const int64_t q_stride_, sums_stride_;
  float *const q_, *const sums_, *const largest_, *const kept_;
  float* const totals_;  // a vector for each row, whose lanes add up to its sum of weights
  float *const tile_, *const widened_;
  int64_t *const k_at_, *const v_at_;
};

}  // namespace

void AttendFewRows(const Attention& p, const Hiding& hiding, const AttentionBlock* block,
                   int64_t rows, float* partial, Arena& arena) {
  FewRows kernel(p, rows, arena);
  if (block) kernel.Run(hiding, *block, partial);
}

}  // namespace bfc::cpu::BFC_ISA::attention
