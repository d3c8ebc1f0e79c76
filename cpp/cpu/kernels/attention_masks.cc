// What happens to scores between the two products: which keys a window of rows sees, and the steps.

#include "cpu/kernels/attention_block.h"

namespace bfc::cpu::BFC_ISA::attention {
namespace {

Sight Negated(Sight sight) {
  return sight == Sight::kSome ? sight : sight == Sight::kAll ? Sight::kNone : Sight::kAll;
}

BFC_INLINE bool Any(I32 mask) {
  return Reduce(mask, [](I32 a, I32 b) { return a | b; }) != 0;
}

// Calls `use(at, row, key)` for each vector of a window's tile. `row` counts from the block's
// first, and `key` from the window's.
template <bool kRowsInLanes, class Use>
BFC_INLINE void ForTile(const Window& window, Use use) {
  const int64_t lines = kRowsInLanes ? window.keys : window.rows;
  const int64_t lanes = kRowsInLanes ? window.rows : window.keys, row = window.row;
  for (int64_t lane = 0; lane < lanes; lane += kFloats) {
    for (int64_t line = 0; line < lines; ++line) {
      use(line * kLine + lane, row + (kRowsInLanes ? lane : line), kRowsInLanes ? line : lane);
    }
  }
}

template <bool kInLanes>
BFC_INLINE U32 Words(const uint32_t* p) {
  return kInLanes ? Load<uint32_t>(p) : U32{} + *p;
}

}  // namespace

Rows::Rows(const Attention& p, int64_t count, Arena& arena)
    : p(p),
      count(count),
      padded(RoundUp(count, kPadding)),
      offsets_(arena.Take<int64_t>(p.side_count * padded)),
      words_(arena.Take<uint32_t>(p.side_count * padded)),
      by_key_(arena.Take<uint32_t>(kLine)),
      gathered_(arena.Take<float>(kTileFloats)),
      widened_(arena.Take<float>(kTileFloats)),
      seen_(arena.Take<int32_t>(kTileFloats)),
      any_seen_(arena.Take<int32_t>(kTileFloats)) {}

void Rows::Start(int64_t first) {
  for (int axis = p.axes - 1; axis >= 0; first /= p.shape[axis--]) {
    index_[axis] = first % p.shape[axis];
  }
  for (int side = 0; side < p.side_count; ++side) {
    const Spread& array = p.sides[side];
    int64_t* const offsets = offsets_ + side * padded;
    Offsets(array, offsets);
    if (array.key_stride || (array.type != Type::kI32 && array.type != Type::kF32)) continue;
    const char* const data = static_cast<const char*>(array.data);
    for (int64_t row = 0; row < padded; ++row) {
      words_[side * padded + row] =
          data ? LoadBits<uint32_t>(data + 4 * offsets[row]) : static_cast<uint32_t>(offsets[row]);
    }
  }
}

void Rows::Offsets(const Spread& array, int64_t* to) const {
  int64_t index[kMaxAttentionAxes], offset = array.offset, row = 0;
  for (int axis = 0; axis < p.axes; ++axis) {
    offset += (index[axis] = index_[axis]) * array.strides[axis];
  }
  if (p.axes == 0) to[row++] = offset;
  while (row < count) {
    // One run along the last axis, and then the carry into the others.
    int axis = p.axes - 1;
    const int64_t run = Min(p.shape[axis] - index[axis], count - row), stride = array.strides[axis];
    for (const int64_t end = row + run; row < end; offset += stride) to[row++] = offset;
    for (index[axis] += run; axis > 0 && index[axis] == p.shape[axis]; ++index[--axis]) {
      offset += array.strides[axis - 1] - p.shape[axis] * array.strides[axis], index[axis] = 0;
    }
  }
  for (const int64_t last = to[row - 1]; row < padded; ++row) to[row] = last;
}

Sight Rows::LookAtRange(const Test& test, const Window& window) const {
  // The keys' entries are within `spread` of `least`.
  const int64_t offset = offsets_[test.array * padded + window.row] + window.key;
  uint32_t least = offset, spread = window.keys - 1;
  if (const int32_t* entries = static_cast<const int32_t*>(p.sides[test.array].data)) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (int64_t i = offset; i < offset + window.keys; ++i) {
      low = entries[i] < low ? entries[i] : low, high = entries[i] > high ? entries[i] : high;
    }
    least = low, spread = static_cast<uint32_t>(high) - least;
  }
  const uint32_t *low = words_ + test.low * padded, *high = words_ + test.high * padded;
  uint32_t all = 1, none = 1;
  for (int64_t row = window.row; row < window.row + window.rows; ++row) {
    const uint32_t steps = least - low[row], most = high[row] - low[row];
    all &= (steps <= most) & (spread <= most - steps);
    none &= (steps > most) & (spread <= ~steps);
  }
  return all ? Sight::kAll : none ? Sight::kNone : Sight::kSome;
}

// A mask shows a key where it is not zero, and a bias leaves it as it is where it is zero.
Sight Rows::LookAtArray(int side, bool is_bias, const Window& window) const {
  const Spread& array = p.sides[side];
  const int64_t* const offsets = offsets_ + side * padded;
  const int64_t first = array.key_stride * window.key, keys = array.key_stride ? window.keys : 1;
  I32 shows = {}, changes = {};
  const auto note = [&](F32 entries) {
    shows |= is_bias ? ~(entries <= kHidingBias) : entries != 0;
    changes |= is_bias ? entries != 0 : entries == 0;
  };
  WithElements<float>({array.data, array.type}, [&](auto* data) {
    for (int64_t row = window.row; row < window.row + window.rows; ++row) {
      if (row > window.row && offsets[row] == offsets[row - 1]) continue;
      const auto* const line = data + offsets[row] + first;
      if (keys == 1) {
        note(Splat(Part{1}.Get<float>(line)[0]));
      } else if (keys < kFloats) {
        const F32 entries = Part{keys & (kFloats - 1)}.Get<float>(line);
        note(I32(KeepFirst<float>(Splat(1.f), keys)) ? entries : Splat(entries[0]));
      } else {
        for (int64_t i = 0; i < keys; i += kFloats)
          note(Load<float>(line + Min(i, keys - kFloats)));
      }
      if (row == window.row && Any(shows) && Any(changes)) return;
    }
  });
  return !Any(changes) ? Sight::kAll : !Any(shows) ? Sight::kNone : Sight::kSome;
}

Sights Rows::Look(const Hiding& hiding, const Window& window) const {
  Sights sights = {};
  for (int i = 0; i < p.step_count; ++i) {
    const ScoreStep& step = p.steps[i];
    const bool hides = hiding.steps >> i & 1;
    Sight sight = step.first_test < step.end_test ? Sight::kAll : Sight::kSome, any = Sight::kNone;
    if (hides && step.operation == ScoreOperation::kAdd) {
      sight = LookAtArray(step.array, true, window);
    }
    for (int t = step.first_test; t < step.end_test; ++t) {
      const Test& test = p.tests[t];
      const Sight plain =
          test.low < 0 ? LookAtArray(test.array, false, window) : LookAtRange(test, window);
      const Sight own = sights.of_test[t] = test.is_negated ? Negated(plain) : plain;
      any = own > any ? own : any;
      if (!test.or_next) sight = any < sight ? any : sight, any = Sight::kNone;
    }
    sights.of_step[i] = sight;
    sights.is_hidden |= hides && sight == Sight::kNone;
    sights.is_half_hidden |= hides && sight == Sight::kSome;
  }
  return sights;
}

// By bisection, which looks at each key once at most.
Keys Rows::Visible(const Hiding& hiding, Keys keys, int64_t step) const {
  if (!hiding.steps) return keys;
  const auto key_at = [&](int64_t i) { return Min(keys.begin + i * step, keys.end); };
  const auto is_hidden = [&](int64_t begin, int64_t end) {
    return Look(hiding, {0, count, key_at(begin), key_at(end) - key_at(begin)}).is_hidden;
  };
  int64_t begin = 0, end = CeilDiv(keys.end - keys.begin, step);
  for (int64_t shown = end && is_hidden(end - 1, end) ? 0 : end; shown < end;) {
    const int64_t middle = (shown + end) / 2;
    is_hidden(middle, end) ? end = middle : shown = middle + 1;
  }
  for (int64_t shown = end && is_hidden(0, 1) ? end : 0; begin < shown;) {
    const int64_t middle = (begin + shown + 1) / 2;
    is_hidden(begin, middle) ? begin = middle : shown = middle - 1;
  }
  return {key_at(begin), key_at(end)};
}

// Puts a window of a side array into `gathered_`, as a tile.
void Rows::Gather(int side, const Window& window, bool rows_in_lanes) const {
  const Spread& array = p.sides[side];
  const int64_t* const offsets = offsets_ + side * padded + window.row;
  int64_t differs = 0;
  for (int64_t row = 1; row < window.rows; ++row) differs |= offsets[row] ^ offsets[0];
  const int64_t rows = !differs ? 1 : rows_in_lanes ? RoundUp(window.rows, kFloats) : window.rows;
  const Lines lines = {array.key_stride * window.key, 0, offsets, rows,
                       array.key_stride ? window.keys : 1};
  const bool is_full = differs && array.key_stride;
  WidenLines(array, lines, 1, is_full && !rows_in_lanes ? gathered_ : widened_, kLine);
  if (is_full) {
    if (rows_in_lanes) TransposeLines(widened_, kLine, rows, window.keys, gathered_, kLine);
    return;
  }
  // It varies along one axis at most, so each line is a copy of another, or is one number.
  const int64_t step = differs ? kLine : array.key_stride;
  const bool varies_in_lanes = rows_in_lanes == (differs != 0);
  const int64_t count = rows_in_lanes ? window.keys : window.rows;
  const int64_t lanes = RoundUp(rows_in_lanes ? window.rows : window.keys, kFloats);
  for (int64_t i = 0; varies_in_lanes && i < lanes; ++i) gathered_[i] = widened_[i * step];
  for (int64_t line = 0; line < count; ++line) {
    for (int64_t lane = 0; lane < lanes; lane += kFloats) {
      Store(gathered_ + line * kLine + lane,
            varies_in_lanes ? Load<float>(gathered_ + lane) : Splat(widened_[line * step]));
    }
  }
}

const uint32_t* Rows::WordsByKey(int side, const Window& window) const {
  const int64_t offset = offsets_[side * padded + window.row] + window.key;
  if (const char* data = static_cast<const char*>(p.sides[side].data)) {
    __builtin_memcpy(by_key_, data + 4 * offset, 4 * window.keys);
  } else {
    for (uint32_t i = 0; i < kLine; ++i) by_key_[i] = static_cast<uint32_t>(offset) + i;
  }
  return by_key_;
}

// Leaves in `seen_` where the step's tests all pass. At least one must be in doubt.
template <bool kRowsInLanes>
void Rows::FindSeen(const ScoreStep& step, const Window& window, const Sights& sights) const {
  const int32_t *all_before = nullptr, *any_before = nullptr;
  for (int t = step.first_test; t < step.end_test; ++t) {
    const Test& test = p.tests[t];
    if (sights.of_test[t] == Sight::kAll && !any_before && !test.or_next) continue;
    int32_t* const to = test.or_next ? any_seen_ : seen_;
    const int32_t *const all = test.or_next ? nullptr : all_before, flip = -test.is_negated;
    const auto note = [=](int64_t at, I32 passes) {
      passes ^= flip;
      if (any_before) passes |= Load<int32_t>(any_before + at);
      if (all) passes &= Load<int32_t>(all + at);
      Store(to + at, passes);
    };
    if (test.low < 0) {
      Gather(test.array, window, kRowsInLanes);
      ForTile<kRowsInLanes>(window, [=, entries = gathered_](int64_t at, int64_t, int64_t) {
        note(at, Load<float>(entries + at) != 0);
      });
    } else {
      const uint32_t *low = words_ + test.low * padded, *high = words_ + test.high * padded;
      const uint32_t* const entries = WordsByKey(test.array, window);
      ForTile<kRowsInLanes>(window, [=](int64_t at, int64_t row, int64_t key) {
        const U32 from = Words<kRowsInLanes>(low + row);
        note(at,
             Words<!kRowsInLanes>(entries + key) - from <= Words<kRowsInLanes>(high + row) - from);
      });
    }
    any_before = test.or_next ? any_seen_ : nullptr;
    if (!test.or_next) all_before = seen_;
  }
}

template <bool kRowsInLanes>
void Rows::ApplyStep(const ScoreStep& step, const Window& window, const Sights& sights, float* tile,
                     float* tanhs) const {
  const auto change = [&](auto changed) {
    ForTile<kRowsInLanes>(window, [=](int64_t at, int64_t row, int64_t key) {
      Store(tile + at, changed(Load<float>(tile + at), at, row, key));
    });
  };
  const F32 value = Splat(step.value);
  switch (const ScoreOperation operation = step.operation) {
    case ScoreOperation::kScale:
      return change([=](F32 s, auto...) { return s * value; });
    case ScoreOperation::kTanh:
      return change([=](F32 s, int64_t at, auto...) {
        s = Tanh(s);
        if (tanhs) Store(tanhs + at, s);
        return s * value;
      });
    case ScoreOperation::kAdd:
    case ScoreOperation::kMultiply:
      Gather(step.array, window, kRowsInLanes);
      return change([=, entries = gathered_](F32 s, int64_t at, auto...) {
        const F32 entry = Load<float>(entries + at);
        return operation == ScoreOperation::kAdd ? s + entry : s * entry;
      });
    case ScoreOperation::kAddDistance:
    case ScoreOperation::kAddAbsDistance: {
      const uint32_t *origins = words_ + step.origin * padded,
                     *slopes = words_ + step.slope * padded;
      const uint32_t* const places = WordsByKey(step.array, window);
      const uint32_t kept = operation == ScoreOperation::kAddDistance ? ~0u : INT32_MAX;
      const bool is_float = p.sides[step.array].type == Type::kF32;
      return change([=](F32 s, int64_t, int64_t row, int64_t key) {
        const U32 a = Words<!kRowsInLanes>(places + key), b = Words<kRowsInLanes>(origins + row);
        const F32 distance = is_float ? F32(a) - F32(b) : __builtin_convertvector(I32(a - b), F32);
        return s + F32(Words<kRowsInLanes>(slopes + row)) * F32(U32(distance) & kept);
      });
    }
    case ScoreOperation::kReplaceHidden:
    case ScoreOperation::kAddToHidden:
      FindSeen<kRowsInLanes>(step, window, sights);
      return change([=, seen = seen_](F32 s, int64_t at, auto...) {
        const F32 hidden = operation == ScoreOperation::kAddToHidden ? s + value : value;
        return Load<int32_t>(seen + at) ? s : hidden;
      });
  }
}

void Rows::Apply(int begin, int end, const Window& window, const Sights& sights, bool rows_in_lanes,
                 float* tile, float* tanhs) const {
  for (int i = begin; i < end; ++i) {
    if (sights.of_step[i] == Sight::kAll) continue;
    rows_in_lanes ? ApplyStep<true>(p.steps[i], window, sights, tile, tanhs)
                  : ApplyStep<false>(p.steps[i], window, sights, tile, tanhs);
  }
}

void Rows::ApplyDerivatives(int begin, int end, const Window& window, const Sights& sights,
                            float* tile, const float* tanhs) const {
  for (int i = end - 1; i >= begin; --i) {
    ScoreStep step = p.steps[i];
    if (sights.of_step[i] == Sight::kAll) continue;
    switch (step.operation) {
      case ScoreOperation::kTanh:
        ForTile<true>(window, [=](int64_t at, auto...) {
          const F32 t = Load<float>(tanhs + at);
          Store(tile + at, Load<float>(tile + at) * ((1 - t) * (1 + t) * step.value));
        });
        break;
      case ScoreOperation::kReplaceHidden:
        step.value = 0;
        [[fallthrough]];
      case ScoreOperation::kScale:
      case ScoreOperation::kMultiply:
        ApplyStep<true>(step, window, sights, tile, nullptr);
        break;
      case ScoreOperation::kAdd:
      case ScoreOperation::kAddDistance:
      case ScoreOperation::kAddAbsDistance:
      case ScoreOperation::kAddToHidden:
        break;
    }
  }
}

}  // namespace bfc::cpu::BFC_ISA::attention
