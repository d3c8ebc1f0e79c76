// Attention and its gradient: every layout, mask and bias, against plain loops in float64.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <deque>
#include <numeric>
#include <utility>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

struct AttentionSizes {
  int64_t batch, heads, queries, sharing, keys, width, value_width;
};
// The axes of every case. A row is a query, and one of the heads that share a key.
enum AttentionAxis { kBatch, kHeads, kQueries, kSharing, kKeys };

class AttentionCase {
 public:
  AttentionCase(Random& random, const AttentionSizes& sizes) : random_(random) {
    p.group_axes = 2, p.axes = 4;
    p.shape[kBatch] = sizes.batch, p.shape[kHeads] = sizes.heads;
    p.shape[kQueries] = sizes.queries, p.shape[kSharing] = sizes.sharing;
    p.groups = sizes.batch * sizes.heads, p.rows = sizes.queries * sizes.sharing;
    p.keys = sizes.keys, p.width = sizes.width, p.value_width = sizes.value_width;
    p.scale = random.OneIn(8) ? 300 : random.Pick({1.f, 0.25f, -2.f});
    const auto narrow = [&] { return random.Pick({Type::kF32, Type::kBF16, Type::kF16}); };
    q_ = &Floats(p.q, narrow(), {kBatch, kHeads, kQueries, kSharing}, p.width);
    k_ = &Floats(p.k, narrow(), {kBatch, kHeads, kKeys}, p.width);
    v_ = &Floats(p.v, narrow(), {kBatch, kHeads, kKeys}, p.value_width);
    d_out_ = &Floats(p.d_out, narrow(), {kBatch, kHeads, kQueries, kSharing}, p.value_width);
    AddSteps();
  }

  void Check(Checker& checker, bool has_gradient) {
    const auto result = [&](Spread& spread, std::vector<int> axes, int64_t width) {
      Result made(Type::kF32, Arrange(spread, axes, width, false));
      spread.data = made.array.data();
      return made;
    };
    const std::vector<int> by_row = {kBatch, kHeads, kQueries, kSharing};
    Result out = result(p.out, by_row, p.value_width), totals = result(p.totals, by_row, 2);
    Result d_q = result(p.d_q, by_row, p.width);
    Result d_k = result(p.d_k, {kBatch, kHeads, kKeys}, p.width);
    Result d_v = result(p.d_v, {kBatch, kHeads, kKeys}, p.value_width);
    std::vector<Estimate> k_sums(d_k.array.size()), v_sums(d_v.array.size());
    for (int64_t row = 0; row < p.groups * p.rows; ++row) {
      Weigh(row);
      for (int64_t j = 0; j < p.value_width; ++j) {
        Estimate sum;
        for (int64_t key = 0; key < p.keys; ++key) Add(sum, Used(key), V(row, key, j));
        out.Expect(At(p.out, row) + j, sum);
      }
      totals.Expect(At(p.totals, row), largest_), totals.Expect(At(p.totals, row) + 1, sum_);
      if (has_gradient) ExpectGradients(row, d_q, k_sums, v_sums);
    }
    p.feeds_gradient = has_gradient;
    if (!has_gradient) {
      if (random_.OneIn(4)) return checker.Check(Attention(p), {&out, &totals});
      p.totals.data = nullptr;
      return checker.Check(Attention(p), {&out});
    }
    for (size_t i = 0; i < k_sums.size(); ++i) d_k.Expect(i, k_sums[i]);
    for (size_t i = 0; i < v_sums.size(); ++i) d_v.Expect(i, v_sums[i]);
    // The back end runs the attention first, for the totals that only its own scores agree with.
    if (random_.OneIn(4)) {
      p.d_k.data = nullptr;
      return checker.Check(p, {&out, &totals, &d_q, &d_v});
    }
    checker.Check(p, {&out, &totals, &d_q, &d_k, &d_v});
  }

  AttentionGradient p;

 private:
  static constexpr double kRounding = 0x1p-24;

  // Puts the axes in a random order, perhaps with gaps, and returns the size of the array.
  int64_t Arrange(Spread& spread, std::vector<int> axes, int64_t width, bool has_gaps) {
    for (size_t i = axes.size(); i > 1; --i) std::swap(axes[i - 1], axes[random_.Bits() % i]);
    int64_t stride = width, size = width;
    for (const int axis : axes) {
      const int64_t count = axis == kKeys ? p.keys : p.shape[axis];
      stride += has_gaps ? random_.Between(0, 2) : 0;
      (axis == kKeys ? spread.key_stride : spread.strides[axis]) = stride;
      size += (count - 1) * stride, stride *= count;
    }
    return size + (spread.offset = has_gaps ? random_.Between(0, 5) : 0);
  }

  Array& Floats(Spread& spread, Type type, const std::vector<int>& axes, int64_t width) {
    Array& array = arrays_.emplace_back(type, Arrange(spread, axes, width, true), random_);
    spread.data = array.data(), spread.type = type;
    return array;
  }

  // A side array, whose entry is `value(index along its first axis, key)`.
  template <class Value>
  int Side(Type type, const std::vector<int>& axes, bool has_keys, Value value) {
    Spread& spread = p.sides[p.side_count];
    Array& array = Floats(spread, type, axes, has_keys ? p.keys : 1);
    spread.key_stride = has_keys;
    for (int64_t row = 0; row < p.groups * p.rows; ++row) {
      for (int64_t key = 0; key < (has_keys ? p.keys : 1); ++key) {
        array.Set(At(spread, row, key), value(axes.empty() ? 0 : Index(row, axes[0]), key));
      }
    }
    sides_.push_back(&array);
    return p.side_count++;
  }

  // A side array with no data. It counts along `axis`, or with none is a constant.
  int Positions(int64_t first, int axis = -1) {
    Spread& spread = p.sides[p.side_count];
    spread.type = Type::kI32, spread.offset = first;
    if (axis >= 0) (axis == kKeys ? spread.key_stride : spread.strides[axis]) = 1;
    sides_.push_back(nullptr);
    return p.side_count++;
  }

  std::vector<int> SomeAxes() {
    std::vector<int> axes;
    for (const int axis : {kQueries, kBatch, kHeads, kSharing}) {
      if (random_.OneIn(2)) axes.push_back(axis);
    }
    return axes;
  }

  Test RandomTest() {
    const int64_t last = p.keys - p.shape[kQueries], cut = random_.Between(0, p.keys);
    const auto any = [&](int64_t, int64_t) { return random_.Between(-1, p.keys); };
    switch (random_.Between(0, 6)) {
      case 0:  // causal
        return {Positions(0, kKeys), Positions(INT32_MIN), Positions(last, kQueries)};
      case 1:  // a window
        return {Positions(0, kKeys), Positions(last - cut, kQueries), Positions(last, kQueries)};
      case 2:  // a length for each request, as the keys that are not from there on
        return {Positions(0, kKeys), Side(Type::kI32, {kBatch}, false, any), Positions(INT32_MAX),
                true};
      case 3: {  // packed documents
        const auto by_key = [&](int64_t, int64_t key) { return key / (cut + 1); };
        const auto by_row = [&](int64_t query, int64_t) { return (query + last) / (cut + 1); };
        const int own = Side(Type::kI32, {kQueries}, false, by_row);
        return {Side(Type::kI32, {kBatch}, true, by_key), own, own};
      }
      case 4: {  // ranges that wrap around
        const auto near_end = [&](int64_t, int64_t) {
          return static_cast<int32_t>(uint32_t{INT32_MAX} + random_.Between(-3, 3));
        };
        return {Side(Type::kI32, {kHeads}, true, near_end),
                Side(Type::kI32, SomeAxes(), false, near_end), Positions(INT32_MIN + 1)};
      }
      case 5:
        return {Side(Type::kI8, SomeAxes(), !random_.OneIn(4),
                     [&](int64_t i, int64_t key) { return key <= i + cut; })};
      default:
        return {Side(random_.Pick({Type::kI8, Type::kF32}), SomeAxes(), !random_.OneIn(4),
                     [&](int64_t, int64_t) { return !random_.OneIn(3); }),
                -1, -1, random_.OneIn(2)};
    }
  }

  ScoreStep Mask(ScoreOperation operation, float value, int tests) {
    ScoreStep step = {operation, value, -1, -1, -1, tests_, tests_ + tests};
    for (; tests_ < step.end_test; ++tests_) {
      p.tests[tests_] = RandomTest();
      p.tests[tests_].or_next = tests_ + 1 < step.end_test && random_.OneIn(3);
    }
    return step;
  }

  ScoreStep RandomStep(bool& has_tanh) {
    const auto uniform = [&](int64_t, int64_t) { return random_.Uniform(); };
    const Type type = random_.Pick({Type::kF32, Type::kBF16, Type::kF16});
    const int64_t cut = random_.Between(0, p.keys);
    switch (random_.Between(0, 9)) {
      case 0:
        return {ScoreOperation::kScale, random_.Pick({0.125f, 1.f, 0.7f})};
      case 1:
        if (!std::exchange(has_tanh, true)) return {ScoreOperation::kTanh, 5};
        [[fallthrough]];
      case 2:
        return {random_.Pick({ScoreOperation::kAdd, ScoreOperation::kMultiply}), 0,
                Side(type, SomeAxes(), !random_.OneIn(4), uniform)};
      case 3: {
        const double hidden = random_.Pick<double>({-1e9, -INFINITY});
        const auto mask = [&](int64_t i, int64_t key) { return key <= i + cut ? 0 : hidden; };
        return {ScoreOperation::kAdd, 0, Side(Type::kF32, SomeAxes(), true, mask)};
      }
      case 4: {
        const auto place = [&](int64_t i, int64_t key) { return i + key; };
        const auto slope = [&](int64_t, int64_t) { return random_.Uniform() / 16; };
        const bool is_float = random_.OneIn(2);
        return {random_.Pick({ScoreOperation::kAddDistance, ScoreOperation::kAddAbsDistance}), 0,
                is_float ? Side(Type::kF32, {}, true, place) : Positions(0, kKeys),
                is_float ? Side(Type::kF32, {kQueries}, false, place) : Positions(3, kQueries),
                Side(Type::kF32, {kHeads, kSharing}, false, slope)};
      }
      case 5:
        return Mask(ScoreOperation::kAddToHidden, random_.Pick({-1e4f, -1e9f, -1e30f}), 1);
      default:
        return Mask(ScoreOperation::kReplaceHidden,
                    random_.Pick({-INFINITY, -FLT_MAX, -1e9f, -1e3f, 0.f}), random_.Between(1, 2));
    }
  }

  void AddSteps() {
    bool has_tanh = false;
    for (int64_t count = random_.Between(0, 3); count > 0; --count) {
      p.steps[p.step_count++] = RandomStep(has_tanh);
    }
    p.score_steps = p.step_count;
    p.empty_rows_are_zero = random_.OneIn(4);
    if (random_.OneIn(6)) p.steps[p.step_count++] = Mask(ScoreOperation::kReplaceHidden, 0, 1);
    if (random_.OneIn(8)) p.steps[p.step_count++] = {ScoreOperation::kScale, 1.25};
  }

  int64_t Index(int64_t row, int axis) const {
    for (int later = p.axes - 1; later > axis; --later) row /= p.shape[later];
    return row % p.shape[axis];
  }
  int64_t At(const Spread& spread, int64_t row, int64_t key = 0) {
    if (row != indexed_row_) {
      for (int axis = 0; axis < p.axes; ++axis) index_[axis] = Index(row, axis);
      indexed_row_ = row;
    }
    const int64_t first = spread.offset + key * spread.key_stride;
    return std::inner_product(index_, index_ + p.axes, spread.strides, first);
  }
  double Entry(int side, int64_t row, int64_t key) {
    const int64_t at = At(p.sides[side], row, key);
    return sides_[side] ? (*sides_[side])[at] : at;
  }
  double K(int64_t row, int64_t key, int64_t i) { return (*k_)[At(p.k, row, key) + i]; }
  double V(int64_t row, int64_t key, int64_t i) { return (*v_)[At(p.v, row, key) + i]; }

  bool Sees(const ScoreStep& step, int64_t row, int64_t key) {
    bool any = false;
    for (int t = step.first_test; t < step.end_test; ++t) {
      const Test& test = p.tests[t];
      const double entry = Entry(test.array, row, key);
      bool passes = entry != 0;
      if (test.low >= 0) {
        const double low = Entry(test.low, row, key), high = Entry(test.high, row, key);
        passes = low <= high ? low <= entry && entry <= high : entry >= low || entry <= high;
      }
      any |= passes != test.is_negated;
      if (!test.or_next && !std::exchange(any, false)) return false;
    }
    return true;
  }

  // Applies steps to a value, and multiplies `slope` by their derivative.
  Estimate Stepped(Estimate s, int begin, int end, int64_t row, int64_t key, Estimate& slope) {
    const auto times = [&](double factor) {
      s = {s.value * factor, s.error * std::abs(factor)};
      slope = {slope.value * factor, slope.error * std::abs(factor)};
    };
    for (int i = begin; i < end; ++i) {
      const ScoreStep& step = p.steps[i];
      const double entry = step.array < 0 ? 0 : Entry(step.array, row, key);
      switch (step.operation) {
        case ScoreOperation::kScale:
          times(step.value);
          break;
        case ScoreOperation::kMultiply:
          times(entry);
          break;
        case ScoreOperation::kTanh: {
          const double t = std::tanh(s.value), error = std::min(s.error, 2.0) + 8 * kRounding;
          s = {t, error};
          slope = {slope.value * (1 - t * t), std::abs(slope.value) * 2 * error};
          times(step.value);
          break;
        }
        case ScoreOperation::kAdd:
          s.value += entry;
          break;
        case ScoreOperation::kAddDistance:
        case ScoreOperation::kAddAbsDistance: {
          const double distance = entry - Entry(step.origin, row, key);
          const bool is_abs = step.operation == ScoreOperation::kAddAbsDistance;
          const double term =
              Entry(step.slope, row, key) * (is_abs ? std::abs(distance) : distance);
          s = {s.value + term, s.error + std::abs(term) * kRounding};
          break;
        }
        case ScoreOperation::kAddToHidden:
          s.value += Sees(step, row, key) ? 0 : step.value;
          break;
        case ScoreOperation::kReplaceHidden:
          if (!Sees(step, row, key)) s = {step.value}, slope = {};
          continue;
      }
      // A huge value absorbs what is added to it, so there float32 is followed exactly.
      if (std::abs(s.value) > 1e15) {
        s = {Round(s.value, Type::kF32)};
      } else if (std::isfinite(s.value)) {
        s.error += std::abs(s.value) * kRounding;
      }
    }
    return s;
  }

  // Adds a product to a sum of float32, whose roundings mostly cancel.
  static void Add(Estimate& sum, Estimate a, Estimate b) {
    sum.value += a.value * b.value;
    sum.error += a.error * (std::abs(b.value) + b.error) + std::abs(a.value) * b.error +
                 16 * kRounding * std::abs(a.value * b.value);
  }
  static void Add(Estimate& sum, Estimate a, double b) { Add(sum, a, Estimate{b}); }

  // Finds the softmax of one row.
  void Weigh(int64_t row) {
    std::vector<Estimate> scores(p.keys);
    slopes_.assign(p.keys, {p.scale}), weights_.resize(p.keys), factors_.resize(p.keys);
    double low = -FLT_MAX, high = -FLT_MAX;
    largest_ = {-FLT_MAX};
    for (int64_t key = 0; key < p.keys; ++key) {
      Estimate& s = scores[key];
      for (int64_t i = 0; i < p.width; ++i)
        Add(s, {(*q_)[At(p.q, row) + i] * p.scale}, K(row, key, i));
      s = Stepped(s, 0, p.score_steps, row, key, slopes_[key]);
      largest_.value = std::max(largest_.value, s.value);
      low = std::max(low, s.value - s.error), high = std::max(high, s.value + s.error);
      Estimate unused;
      factors_[key] = Stepped({1}, p.score_steps, p.step_count, row, key, unused).value;
    }
    largest_.error = high - low;
    sum_ = {};
    for (int64_t key = 0; key < p.keys; ++key) {
      const double x = scores[key].value - largest_.value, weight = std::exp(x);
      const double doubt = scores[key].error + largest_.error;
      const double most = std::exp(std::min(x + doubt, 0.0)), least = std::exp(x - doubt);
      const double error = most - least + (most ? most * kRounding * (4 + 2 * std::abs(x)) : 0);
      Add(sum_, weights_[key] = {weight, error + (x > -INFINITY) * 1e-37}, 1);
    }
    const double inverse = sum_.value == 0 && p.empty_rows_are_zero ? 0 : 1 / sum_.value;
    for (Estimate& weight : weights_) {
      weight.value *= inverse;
      const double least = std::max(sum_.value - sum_.error, 1.0);
      weight.error = (weight.error + weight.value * sum_.error) / least;
    }
  }
  // The weight that a key's value gets. What a step replaces is zero, even in a row of NaN.
  Estimate Used(int64_t key) const {
    return {weights_[key].value * factors_[key], weights_[key].error * factors_[key]};
  }

  void ExpectGradients(int64_t row, Result& d_q, std::vector<Estimate>& d_k,
                       std::vector<Estimate>& d_v) {
    std::vector<Estimate> d_weights(p.keys), q_sums(p.width);
    const int64_t g = At(p.d_out, row);
    Estimate mean;
    for (int64_t key = 0; key < p.keys; ++key) {
      for (int64_t j = 0; j < p.value_width; ++j) {
        Add(d_weights[key], {(*d_out_)[g + j] * factors_[key]}, V(row, key, j));
        if (factors_[key]) Add(d_v[At(p.d_v, row, key) + j], Used(key), (*d_out_)[g + j]);
      }
      Add(mean, weights_[key], d_weights[key]);
    }
    for (int64_t key = 0; key < p.keys; ++key) {
      Estimate d_stepped, d_score;
      Add(d_stepped, weights_[key],
          {d_weights[key].value - mean.value, d_weights[key].error + mean.error});
      if (!IsReplaced(row, key)) Add(d_score, d_stepped, slopes_[key]);
      for (int64_t i = 0; i < p.width; ++i) {
        Add(q_sums[i], d_score, K(row, key, i));
        Add(d_k[At(p.d_k, row, key) + i], d_score, (*q_)[At(p.q, row) + i]);
      }
    }
    for (int64_t i = 0; i < p.width; ++i) d_q.Expect(At(p.d_q, row) + i, q_sums[i]);
  }

  bool IsReplaced(int64_t row, int64_t key) {
    return std::any_of(p.steps, p.steps + p.score_steps, [&](const ScoreStep& step) {
      return step.operation == ScoreOperation::kReplaceHidden && !Sees(step, row, key);
    });
  }

  Random& random_;
  std::deque<Array> arrays_;
  std::vector<const Array*> sides_;
  const Array *q_, *k_, *v_, *d_out_;
  int tests_ = 0;
  int64_t indexed_row_ = -1, index_[kMaxAttentionAxes];
  // Of the row at hand. A factor is what the steps after the softmax multiply a weight by.
  std::vector<Estimate> weights_, slopes_;
  std::vector<double> factors_;
  Estimate largest_, sum_;
};

void CheckAttention(Checker& checker, AttentionSizes s, bool has_gradient, bool always = false) {
  const double scores = 1.0 * s.batch * s.heads * s.queries * s.sharing * s.keys;
  if (!checker.BeginOneOfMany(scores * (s.width + s.value_width + 50), always)) return;
  AttentionCase(checker.random, s).Check(checker, has_gradient);
}

}  // namespace

void SweepAttention(Checker& checker) {
  for (int64_t i = 0; i < 360; ++i) {
    const int64_t width = i % 3 ? 16 * (1 + i % 5) : 1 + i * 7 % 70, keys = 1 + i * 37 % 200;
    const int64_t value_width = i % 4 ? width : 1 + i * 11 % 90;
    CheckAttention(checker,
                   {1 + i % 2, 1 + i % 7 / 2, 1 + i % 11 / 9, 1 + i % 6, keys, width, value_width},
                   i % 13 == 0);
    if (i % 3) continue;
    CheckAttention(checker,
                   {1 + i % 2, 1, 1 + i * 13 % 80, 1 + i % 4 / 3, keys, width, value_width},
                   i % 9 < 6);
  }
  // Enough keys to be cut into pieces, enough rows for several blocks, and both for several rounds.
  for (int64_t i = 0; i < 24; ++i) {
    CheckAttention(checker, {1 + i % 2, 2, 1, 1 + i % 3, 900 + 41 * i, 64, 64}, false, i == 0);
    CheckAttention(checker, {1, 1, 13 + i, 1, 1500 + i, 24, 16}, false, i == 0);
  }
  for (int64_t i = 0; i < 6; ++i) {
    CheckAttention(checker, {1, 1 + i % 2, 257 + i, 2, 513 + 20 * i, 3, 2}, true, i == 0);
  }
}

}  // namespace bfc::tests
