// Attention for many rows, and its gradient. A tile has a line of scores for each key, so each row
// is a lane. The softmax then needs no sum across lanes, and heads may have any width.

#include "cpu/kernels/attention_block.h"

namespace bfc::cpu::BFC_ISA::attention {
namespace {

#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif
constexpr int kMostVectors = kRegisters / 8;
constexpr int kLineStep = 4;  // Results are computed for a multiple of this many lines.

// c[i][lane] = c[i][lane] * kept[lane] + the sum over j of a[i * a_line + j * a_step] * b[j][lane].
// All five products of attention and its gradient have this form.
struct Factors {
  const float* a;
  int64_t a_line, a_step;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t lines, lanes, depth;
  const float* kept;  // With none, `c` is overwritten.
};

// Prefetches the next tile of keys and values, a few keys at a time between multiplications.
class Ahead {
 public:
  Ahead() = default;
  Ahead(const Attention& p, int64_t row, int64_t key, int64_t keys) : keys_(keys) {
    for (int i = 0; i < 2; ++i) {
      const Spread& array = i ? p.v : p.k;
      const int64_t bytes = array.type == Type::kF32 ? 4 : 2;
      streams_[i] = {
          Address(array.data) + (OffsetOf(p, array, row) + key * array.key_stride) * bytes,
          array.key_stride * bytes, (i ? p.value_width : p.width) * bytes};
    }
  }

  BFC_INLINE void Fetch() {
    for (const int64_t left = Max(keys_ - kKeysAtOnce, 0); keys_ > left; --keys_) {
      for (auto& [address, stride, bytes] : streams_) {
        for (int64_t i = 0; i < bytes; i += kCacheLine) Prefetch<true>(address + i);
        address += stride;
      }
    }
  }

 private:
  static constexpr int kKeysAtOnce = 2;
  struct {
    uintptr_t address;
    int64_t stride, bytes;
  } streams_[2] = {};
  int64_t keys_ = 0;
};

template <int kLines, int kVectors>
__attribute__((noinline)) void MultiplyTile(const Factors& f, int64_t line, int64_t lane) {
  F32 sums[kLines][kVectors];
  BFC_UNROLL for (auto& row : sums) { BFC_UNROLL for (F32& sum : row) sum = F32{}; }
  const int64_t a_line = f.a_line, a_step = f.a_step, b_stride = f.b_stride, c_stride = f.c_stride;
  const float *a = f.a + line * a_line, *b = f.b + lane;
  int64_t left = f.depth;
  do {
    F32 held[kVectors];
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) held[v] =
        InRegister(Load<float>(b + v * kFloats));
    BFC_UNROLL for (int i = 0; i < kLines; ++i) {
      const F32 value = Splat(a[i * a_line]);
      BFC_UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = Madd(held[v], value, sums[i][v]);
    }
    a += a_step, b += b_stride;
  } while (--left);
  float* const c = f.c + line * c_stride + lane;
  if (const float* const kept = f.kept) {
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 share = Load<float>(kept + lane + v * kFloats);
      BFC_UNROLL for (int i = 0; i < kLines; ++i) {
        sums[i][v] = Madd(Load<float>(c + i * c_stride + v * kFloats), share, sums[i][v]);
      }
    }
  }
  BFC_UNROLL for (int i = 0; i < kLines; ++i) {
    BFC_UNROLL for (int v = 0; v < kVectors; ++v) Store(c + i * c_stride + v * kFloats, sums[i][v]);
  }
}

void Multiply(const Factors& f, Ahead& ahead) {
  const int64_t lines = RoundUp(f.lines, kLineStep);
  for (int64_t lane = 0, left = CeilDiv(f.lanes, kFloats); left > 0;) {
    // One vector by itself would be slow, so the last two runs share out what is left.
    const int64_t vectors = left == kMostVectors + 1 ? left - left / 2 : Min(left, kMostVectors);
    WithConstant<kMostVectors>(vectors, [&](auto known) {
      constexpr int kLines = known == kMostVectors ? 6 : 8;
      constexpr int kRun = kLines == 6 ? 12 : 8;  // a multiple of kLineStep too
      int64_t line = 0;
      for (; line < lines / kRun * kRun; line += kLines) {
        ahead.Fetch(), MultiplyTile<kLines, known>(f, line, lane);
      }
      for (; line < lines; line += kLineStep) MultiplyTile<kLineStep, known>(f, line, lane);
    });
    lane += vectors * kFloats, left -= vectors;
  }
}

// An odd number of cache lines, so that a column's entries are in different sets of the cache.
int64_t StrideOf(int64_t width) { return RoundUp(width, kPadding) | kPadding; }

// A block's rows of some width, as a square of lanes for each tile of rows: [tiles, width, kLine].
struct Transposed {
  Transposed(const Rows& rows, int64_t width, Arena& arena)
      : width(width),
        tile_floats(RoundUp(width, kPadding) * kLine),
        data(arena.Take<float>(CeilDiv(rows.count, kTileRows) * tile_floats)) {}

  float* At(int64_t row) const { return data + row / kTileRows * tile_floats + row % kTileRows; }
  void Clear(int64_t row, int64_t rows) const {
    __builtin_memset(At(row), 0, CeilDiv(rows, kTileRows) * tile_floats * sizeof(float));
  }
  // Both take kPadding rows, whose lines are StrideOf(width) apart.
  void Put(int64_t row, const float* lines) const {
    TransposeLines(lines, StrideOf(width), kPadding, width, At(row), kLine);
  }
  void Get(int64_t row, float* lines) const {
    TransposeLines(At(row), kLine, width, kPadding, lines, StrideOf(width));
  }

  const int64_t width, tile_floats;
  float* const data;
};

// What attention and its gradient share: the walk over tiles, and the scores of each.
class Tiles {
 protected:
  Tiles(const Attention& p, int64_t count, Arena& arena)
      : p_(p),
        rows_(p, count, arena),
        k_stride_(StrideOf(p.width)),
        v_stride_(StrideOf(p.value_width)),
        q_(rows_, p.width, arena),
        k_(arena.Take<float>(kTileKeys * k_stride_)),
        v_(arena.Take<float>(kTileKeys * v_stride_)),
        tile_(arena.Take<float>(kTileFloats)),
        lines_(arena.Take<float>(kPadding * Max(k_stride_, v_stride_))),
        largest_(arena.Take<float>(rows_.padded)),
        offsets_(arena.Take<int64_t>(rows_.padded)) {}

  // Transposes the block's rows of an array. They are left in `lines` too, if that is given.
  void Pack(const Spread& array, float scale, const Transposed& to, float* lines = nullptr) {
    rows_.Offsets(array, offsets_);
    const int64_t stride = StrideOf(to.width);
    for (int64_t row = 0; row < rows_.count; row += kPadding) {
      float* const at = lines ? lines + row * stride : lines_;
      WidenLines(array, {0, 0, offsets_ + row, kPadding, to.width}, scale, at, stride);
      to.Put(row, at);
    }
  }

  // Calls `visit(window, sights)` for the parts of one tile that may not be skipped. On the edge
  // of a mask, each half of the keys takes only the rows that see it.
  template <class Visit>
  void ForVisible(const Hiding& hiding, const AttentionBlock& block, const Window& whole,
                  Visit visit) {
    const Sights sights = rows_.Look(hiding, whole);
    if (sights.is_hidden) return;
    constexpr int kHalf = kTileKeys / 2;
    Window parts[2] = {whole, {}};
    if (sights.is_half_hidden && whole.keys > kHalf) {
      const Window low = Trimmed(hiding, {whole.row, whole.rows, whole.key, kHalf});
      const Window high =
          Trimmed(hiding, {whole.row, whole.rows, whole.key + kHalf, whole.keys - kHalf});
      if (low.rows + high.rows < 2 * whole.rows) parts[0] = low, parts[1] = high;
    }
    for (const Window& part : parts) {
      if (part.rows == 0) continue;
      if (packed_key_ != whole.key) PackKeys(block, whole);
      visit(part, sights);
    }
  }

  // The lines of `k_` and `v_`, and a window's place in a tile.
  int64_t LineOf(const Window& window) const { return window.key - packed_key_; }

  void Scores(const Window& window, const Sights& sights, float* tanhs = nullptr) {
    Multiply({k_ + LineOf(window) * k_stride_, k_stride_, 1, q_.At(window.row), kLine, tile_, kLine,
              window.keys, window.rows, p_.width, nullptr},
             ahead_);
    rows_.Apply(0, p_.score_steps, window, sights, true, tile_, tanhs);
  }

  const Attention& p_;
  Rows rows_;
  const int64_t k_stride_, v_stride_;
  const Transposed q_;
  float *const k_, *const v_, *const tile_, *const lines_, *const largest_;
  int64_t* const offsets_;
  int64_t packed_key_ = -1;
  Ahead ahead_;

 private:
  Window Trimmed(const Hiding& hiding, Window window) const {
    const auto is_hidden = [&](int64_t row, int64_t rows) {
      return rows_.Look(hiding, {row, rows, window.key, window.keys}).is_hidden;
    };
    while (window.rows > 0 && is_hidden(window.row, Min(window.rows, kPadding))) {
      window.row += kPadding, window.rows = Max(window.rows - kPadding, 0);
    }
    while (window.rows > kPadding) {
      const int64_t kept = RoundUp(window.rows, kPadding) - kPadding;
      if (!is_hidden(window.row + kept, window.rows - kept)) break;
      window.rows = kept;
    }
    return window;
  }

  void PackKeys(const AttentionBlock& block, const Window& window) {
    const auto pack = [&](const Spread& array, int64_t width, float* to, int64_t stride) {
      const int64_t first = OffsetOf(p_, array, block.row) + window.key * array.key_stride;
      WidenLines(array, {first, array.key_stride, nullptr, window.keys, width}, 1, to, stride);
    };
    pack(p_.k, p_.width, k_, k_stride_), pack(p_.v, p_.value_width, v_, v_stride_);
    packed_key_ = window.key;
    const int64_t next = window.key + window.keys;
    ahead_ = next < block.keys.end
                 ? Ahead(p_, block.row, next, Min(block.keys.end - next, kTileKeys))
                 : Ahead(p_, block.next_row, block.next_key, kTileKeys);
  }
};

class Forward : Tiles {
 public:
  Forward(const Attention& p, int64_t count, Arena& arena)
      : Tiles(p, count, arena),
        results_(rows_, arena),
        sums_(rows_, p.value_width, arena),
        totals_(arena.Take<float>(rows_.padded)),
        kept_(arena.Take<float>(kLine)),
        visited_(arena.Take<int64_t>(CeilDiv(count, kTileRows))) {}

  void Run(const Hiding& hiding, const AttentionBlock& block, float* partial) {
    rows_.Start(block.row), results_.Start(rows_);
    Pack(p_.q, p_.scale, q_);
    Pass(hiding, block, 0, rows_.count);
    for (int64_t first = 0; first < rows_.count && !partial; first += kTileRows) {
      const int64_t rows = Min(kTileRows, rows_.count - first);
      bool is_trusted = true;
      for (int64_t i = 0; i < rows; ++i) is_trusted &= IsTrusted(hiding, largest_[first + i]);
      if (is_trusted || visited_[first / kTileRows] == rows * p_.keys) continue;
      AttentionBlock all = block;
      all.keys = {0, p_.keys};
      Pass({}, all, first, rows);
    }
    for (int64_t row = 0; row < rows_.count; ++row) {
      if (row % kPadding == 0) sums_.Get(row, lines_);
      results_.Store(row, lines_ + row % kPadding * v_stride_, largest_[row], totals_[row],
                     partial);
    }
  }

 private:
  // Starts these rows from nothing.
  void Pass(const Hiding& hiding, const AttentionBlock& block, int64_t first, int64_t rows) {
    const int64_t end = first + rows;
    sums_.Clear(first, rows);
    for (int64_t row = first; row < RoundUp(end, kPadding); ++row) {
      largest_[row] = kNoScore, totals_[row] = 0;
    }
    for (int64_t row = first; row < end; row += kTileRows) visited_[row / kTileRows] = 0;
    for (int64_t key = block.keys.begin; key < block.keys.end; key += kTileKeys) {
      for (int64_t row = first; row < end; row += kTileRows) {
        const Window whole = {row, Min(kTileRows, end - row), key,
                              Min(kTileKeys, block.keys.end - key)};
        ForVisible(hiding, block, whole, [&](const Window& window, const Sights& sights) {
          visited_[row / kTileRows] += window.rows * window.keys;
          Scores(window, sights);
          for (int64_t lane = 0; lane < window.rows; lane += kFloats) Weigh(window, lane);
          rows_.Apply(p_.score_steps, p_.step_count, window, sights, true, tile_);
          Multiply({v_ + LineOf(window) * v_stride_, 1, v_stride_, tile_, kLine,
                    sums_.At(window.row), kLine, p_.value_width, window.rows, window.keys, kept_},
                   ahead_);
        });
      }
    }
  }

  // Turns the scores of one vector of rows into weights, relative to the largest so far.
  void Weigh(const Window& window, int64_t lane) {
    float* const scores = tile_ + lane;
    const int64_t row = window.row + lane, keys = window.keys;
    const F32 before = Load<float>(largest_ + row);
    F32 most[4] = {before, before, before, before};
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4) {
      BFC_UNROLL for (int i = 0; i < 4; ++i) {
        most[i] = Larger(most[i], Load<float>(scores + (key + i) * kLine));
      }
    }
    for (; key < keys; ++key) most[0] = Larger(most[0], Load<float>(scores + key * kLine));
    const F32 largest = Larger(Larger(most[0], most[1]), Larger(most[2], most[3]));
    F32 total = {};
    _Pragma("GCC unroll 2") for (key = 0; key < keys; ++key) {
      const F32 weights = Weight(Load<float>(scores + key * kLine) - largest);
      Store(scores + key * kLine, weights), total += weights;
    }
    const F32 kept = Weight(before - largest);
    Store(largest_ + row, largest), Store(kept_ + lane, kept);
    Store(totals_ + row, Madd(Load<float>(totals_ + row), kept, total));
  }

  Results results_;
  const Transposed sums_;
  float *const totals_, *const kept_;
  int64_t* const visited_;  // for each tile of rows, how many scores it has computed
};

// With weights w, the gradient of a row's scores is w * (d_w - the sum of w * d_w). That sum is
// also d_out . out, so it is known before any key is read.
class Backward : Tiles {
 public:
  Backward(const Attention& p, int64_t count, Arena& arena)
      : Tiles(p, count, arena),
        d_out_(rows_, p.value_width, arena),
        out_(rows_, p.value_width, arena),
        d_q_(rows_, p.width, arena),
        q_lines_(arena.Take<float>(rows_.padded * k_stride_)),
        d_out_lines_(arena.Take<float>(rows_.padded * v_stride_)),
        d_k_(arena.Take<float>(kTileKeys * k_stride_)),
        d_v_(arena.Take<float>(kTileKeys * v_stride_)),
        d_tile_(arena.Take<float>(kTileFloats)),
        tanhs_(arena.Take<float>(kTileFloats)),
        inverses_(arena.Take<float>(rows_.padded)),
        means_(arena.Take<float>(rows_.padded)),
        ones_(arena.Take<float>(Max(kLine, Max(k_stride_, v_stride_)))) {}

  void Run(const AttentionGradient& p, Hiding hiding, AttentionBlock block, bool starts_rows,
           bool starts_keys) {
    if (starts_keys) ClearKeys(p, block);
    if (block.rows == 0) return;
    rows_.Start(block.row);
    if (!ReadTotals(hiding)) hiding = {};
    block.keys = rows_.Visible(hiding, block.keys, kTileKeys);
    if (block.keys.begin == block.keys.end && !starts_rows) return;

    Pack(p.q, p.scale, q_, q_lines_), Pack(p.d_out, 1, d_out_, d_out_lines_), Pack(p.out, 1, out_);
    FindMeans();
    d_q_.Clear(0, rows_.count);
    for (int64_t i = 0; i < Max(kLine, Max(k_stride_, v_stride_)); ++i) ones_[i] = 1;
    for (int64_t key = block.keys.begin; key < block.keys.end; key += kTileKeys) {
      const int64_t keys = Min(kTileKeys, block.keys.end - key);
      __builtin_memset(d_k_, 0, kTileKeys * k_stride_ * sizeof(float));
      __builtin_memset(d_v_, 0, kTileKeys * v_stride_ * sizeof(float));
      for (int64_t row = 0; row < rows_.count; row += kTileRows) {
        ForVisible(hiding, block, {row, Min(kTileRows, rows_.count - row), key, keys},
                   [&](const Window& window, const Sights& sights) { Add(p, window, sights); });
      }
      if (packed_key_ != key) continue;
      AddToKeys(p.d_k, block.row, {key, key + keys}, d_k_, p.width);
      AddToKeys(p.d_v, block.row, {key, key + keys}, d_v_, p.value_width);
    }
    if (!p.d_q.data) return;
    rows_.Offsets(p.d_q, offsets_);
    for (int64_t row = 0; row < rows_.count; ++row) {
      if (row % kPadding == 0) d_q_.Get(row, lines_);
      StoreLine(lines_ + row % kPadding * k_stride_, p.width, p.scale, !starts_rows,
                static_cast<float*>(p.d_q.data) + offsets_[row]);
    }
  }

 private:
  // Returns whether hidden keys may be skipped. A row that is NaN spreads that to all keys.
  bool ReadTotals(const Hiding& hiding) {
    rows_.Offsets(p_.totals, offsets_);
    bool is_trusted = true;
    for (int64_t row = 0; row < rows_.padded; ++row) {
      const float* const totals = static_cast<const float*>(p_.totals.data) + offsets_[row];
      const bool is_zero = totals[1] == 0 && p_.empty_rows_are_zero;
      largest_[row] = totals[0], inverses_[row] = is_zero ? 0 : 1 / totals[1];
      is_trusted &= IsTrusted(hiding, totals[0]) && (totals[1] > 0 || is_zero);
    }
    return is_trusted;
  }

  // It adds in the order that `Multiply` does. So where one key has all the weight, and `out` is
  // that key's value, the difference is exactly zero.
  void FindMeans() {
    for (int64_t row = 0; row < rows_.padded; row += kFloats) {
      const float *const a = d_out_.At(row), *const b = out_.At(row);
      F32 sum = {};
      for (int64_t i = 0; i < p_.value_width * kLine; i += kLine) {
        sum = Madd(Load<float>(a + i), Load<float>(b + i), sum);
      }
      Store(means_ + row, sum);
    }
  }

  void Add(const AttentionGradient& p, const Window& window, const Sights& sights) {
    const int64_t line = LineOf(window), row = window.row, rows = window.rows, keys = window.keys;
    Scores(window, sights, tanhs_);
    Multiply({v_ + line * v_stride_, v_stride_, 1, d_out_.At(row), kLine, d_tile_, kLine, keys,
              rows, p.value_width, nullptr},
             ahead_);
    rows_.ApplyDerivatives(p.score_steps, p.step_count, window, sights, d_tile_, nullptr);
    for (int64_t lane = 0; lane < rows; lane += kFloats) {
      const F32 largest = Load<float>(largest_ + row + lane);
      const F32 inverse = Load<float>(inverses_ + row + lane),
                mean = Load<float>(means_ + row + lane);
      float *const scores = tile_ + lane, *const gradients = d_tile_ + lane;
      _Pragma("GCC unroll 2") for (int64_t at = 0; at < keys * kLine; at += kLine) {
        const F32 weights = Weight(Load<float>(scores + at) - largest) * inverse;
        Store(scores + at, weights);
        Store(gradients + at, weights * (Load<float>(gradients + at) - mean));
      }
    }
    rows_.Apply(p.score_steps, p.step_count, window, sights, true, tile_);
    rows_.ApplyDerivatives(0, p.score_steps, window, sights, d_tile_, tanhs_);
    if (p.d_v.data) {
      Multiply({tile_, kLine, 1, d_out_lines_ + row * v_stride_, v_stride_, d_v_ + line * v_stride_,
                v_stride_, keys, p.value_width, rows, ones_},
               ahead_);
    }
    if (p.d_k.data) {
      Multiply({d_tile_, kLine, 1, q_lines_ + row * k_stride_, k_stride_, d_k_ + line * k_stride_,
                k_stride_, keys, p.width, rows, ones_},
               ahead_);
    }
    if (p.d_q.data) {
      Multiply({k_ + line * k_stride_, 1, k_stride_, d_tile_, kLine, d_q_.At(row), kLine, p.width,
                rows, keys, ones_},
               ahead_);
    }
  }

  void ClearKeys(const AttentionGradient& p, const AttentionBlock& block) const {
    AddToKeys(p.d_k, block.row, block.keys, nullptr, p.width);
    AddToKeys(p.d_v, block.row, block.keys, nullptr, p.value_width);
  }

  // With no terms, it sets the gradient to zero.
  void AddToKeys(const Spread& gradient, int64_t row, Keys keys, const float* terms,
                 int64_t width) const {
    if (!gradient.data) return;
    float* const first = static_cast<float*>(gradient.data) + OffsetOf(p_, gradient, row);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      float* const to = first + key * gradient.key_stride;
      if (terms) {
        StoreLine(terms + (key - keys.begin) * StrideOf(width), width, 1, true, to);
      } else {
        __builtin_memset(to, 0, width * sizeof(float));
      }
    }
  }

  const Transposed d_out_, out_, d_q_;
  float *const q_lines_, *const d_out_lines_, *const d_k_, *const d_v_;
  float *const d_tile_, *const tanhs_, *const inverses_, *const means_, *const ones_;
};

}  // namespace

void AttendManyRows(const Attention& p, const Hiding& hiding, const AttentionBlock* block,
                    int64_t rows, float* partial, Arena& arena) {
  Forward kernel(p, rows, arena);
  if (block) kernel.Run(hiding, *block, partial);
}

void AddGradients(const AttentionGradient& p, const Hiding& hiding, const AttentionBlock& block,
                  bool starts_rows, bool starts_keys, void* scratch) {
  Arena arena(scratch);
  Backward(p, block.rows, arena).Run(p, hiding, block, starts_rows, starts_keys);
}

int64_t GradientScratchBytes(const Attention& p, int64_t rows) {
  Arena arena(nullptr);
  const Backward measured(p, rows, arena);
  return arena.bytes();
}

}  // namespace bfc::cpu::BFC_ISA::attention
