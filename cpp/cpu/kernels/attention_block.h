// What all of attention's kernels know about a block: its scratch space, where its rows lie, and
// which keys they see.

#pragma once

#include "cpu/attention_table.h"
#include "cpu/kernels/functions.h"

namespace bfc::cpu::BFC_ISA::attention {

constexpr int kFloats = kLanes<float>;
// Rows and widths are padded to this, which is whole vectors on every instruction set.
constexpr int kPadding = 16;
// A tile has this many floats from one line to the next, whichever way its lanes run.
constexpr int kLine = 64;
constexpr int kTileFloats = kLine * kLine;
static_assert(kTileKeys == kLine && kTileRows == kLine);
// A row's largest score starts here and not at -inf, from which a score of -inf would be NaN away.
constexpr float kNoScore = -__FLT_MAX__;

// e^x for x <= 0, to about two rounding errors. It is exactly 1 at 0, and exactly 0 below -88.
BFC_INLINE F32 Weight(F32 x) {
  constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
  // A minimax fit of the relative error of 2^r, for |r| <= 1/2.
  constexpr float kTwoToThe[] = {0.00132647269f, 0.00967151266f, 0.0555073374f,
                                 0.240222421f,   0.693146978f,   1};
  x = x < -88.f ? Splat(-88.f) : x;
  const F32 shifted = Madd(x, Splat(kLog2E), Splat(kRounder));
  const F32 r = Madd(x, Splat(kLog2E), kRounder - shifted);
  return Polynomial(r, kTwoToThe) * F32(U32(shifted) << 23);
}

// Passes over NaN in `b`, which reaches the result through its weight.
BFC_INLINE F32 Larger(F32 a, F32 b) { return b > a ? b : a; }

// Some of a block's rows, counted from its first, and some keys.
struct Window {
  int64_t row, rows, key, keys;
};

enum class Sight : uint8_t { kNone, kSome, kAll };

struct Sights {
  Sight of_step[kMaxScoreSteps];  // kAll if the step's mask changes nothing in the window
  Sight of_test[kMaxTests];
  bool is_hidden;       // The whole window may be skipped.
  bool is_half_hidden;  // A part of it perhaps may.
};

// Hands out scratch space. With none, it only measures.
class Arena {
 public:
  explicit Arena(void* scratch) : base_(Address(scratch)) {}
  template <class T>
  T* Take(int64_t count) {
    const uintptr_t at = base_ + bytes_;
    bytes_ += RoundUp(count * sizeof(T), kCacheLine);
    return reinterpret_cast<T*>(at);
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

class Rows {
 public:
  // Only takes its scratch space.
  Rows(const Attention& p, int64_t count, Arena& arena);
  // Reads what masks and biases say of each row, from row `first` of the problem on.
  void Start(int64_t first);

  // Writes each row's offset in an array. The last is repeated up to a multiple of kPadding.
  void Offsets(const Spread& array, int64_t* to) const;

  Sights Look(const Hiding& hiding, const Window& window) const;
  // Cuts off whole `step`s of keys that are hidden.
  Keys Visible(const Hiding& hiding, Keys keys, int64_t step) const;

  // Runs the steps from `begin` to `end` on a window's tile. A tile has a line for each key if
  // `rows_in_lanes`, and otherwise for each row. A tanh leaves its values in `tanhs`, if given.
  void Apply(int begin, int end, const Window& window, const Sights& sights, bool rows_in_lanes,
             float* tile, float* tanhs = nullptr) const;
  // Multiplies a tile, which has rows in lanes, by the derivatives of those steps.
  void ApplyDerivatives(int begin, int end, const Window& window, const Sights& sights, float* tile,
                        const float* tanhs) const;

  const Attention& p;
  const int64_t count, padded;

 private:
  Sight LookAtRange(const Test& test, const Window& window) const;
  Sight LookAtArray(int side, bool is_bias, const Window& window) const;
  void Gather(int side, const Window& window, bool rows_in_lanes) const;
  template <bool kRowsInLanes>
  void FindSeen(const ScoreStep& step, const Window& window, const Sights& sights) const;
  template <bool kRowsInLanes>
  void ApplyStep(const ScoreStep& step, const Window& window, const Sights& sights, float* tile,
                 float* tanhs) const;
  const uint32_t* WordsByKey(int side, const Window& window) const;

  int64_t index_[kMaxAttentionAxes];  // of the first row
  int64_t* offsets_;                  // [sides, padded]
  uint32_t* words_;                   // [sides, padded], of the arrays that are by row
  uint32_t* by_key_;                  // one line
  float *gathered_, *widened_;        // a tile each
  int32_t *seen_, *any_seen_;         // likewise, as masks
};

// Where the data of one row of the problem starts, for an array with a width.
int64_t OffsetOf(const Attention& p, const Spread& array, int64_t row);

// Widens `rows` runs of `width` elements, times `scale`, to lines that are `stride` apart. Run i
// starts at `first + (offsets ? offsets[i] : i * step)`. Lines are filled up with zeros to a whole
// vector.
struct Lines {
  int64_t first, step;
  const int64_t* offsets;
  int64_t rows, width;
};
void WidenLines(const Spread& from, const Lines& lines, float scale, float* to, int64_t stride);

// to[j][i] = from[i][j], for whole squares of vectors that cover `rows` and `columns`.
void TransposeLines(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                    float* to, int64_t to_stride);

// to = from * scale, or with `adds`, to += from * scale.
void StoreLine(const float* from, int64_t count, float scale, bool adds, float* to);

// Stores what a row knows as its result, or in `partial` if that is given.
struct Results {
  Results(const Rows& rows, Arena& arena);
  void Start(const Rows& rows);
  void Store(int64_t row, const float* sums, float largest, float sum, float* partial) const;

  const Attention& p;
  int64_t *out, *totals;  // offsets
};

BFC_INLINE bool IsTrusted(const Hiding& hiding, float largest) {
  return !hiding.steps || (largest > hiding.floor && largest <= hiding.roof);
}

BFC_INLINE bool HasFewRows(const Attention& p) {
  return p.rows <= kFewAttentionRows && !p.feeds_gradient;
}

// The kernels, with `arena` for scratch space. With no block, they only take what they need of it.
void AttendFewRows(const Attention&, const Hiding&, const AttentionBlock*, int64_t rows,
                   float* partial, Arena&);
void AttendManyRows(const Attention&, const Hiding&, const AttentionBlock*, int64_t rows,
                    float* partial, Arena&);
void AddGradients(const AttentionGradient&, const Hiding&, const AttentionBlock&, bool starts_rows,
                  bool starts_keys, void* scratch);
int64_t GradientScratchBytes(const Attention&, int64_t rows);

}  // namespace bfc::cpu::BFC_ISA::attention
