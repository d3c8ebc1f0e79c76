#include "ffi/attention_arguments.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <string>

namespace bfc::ffi {
namespace {

using xla::ffi::DataType;
using Types = std::initializer_list<Type>;

const Types kFloats = {Type::kF32, Type::kBF16, Type::kF16};
const Types kSideTypes = {Type::kF32, Type::kBF16, Type::kF16, Type::kI8, Type::kI32};
// No size or stride is larger, and no count of rows or of scores. So none of their sums overflows.
constexpr int64_t kLargest = int64_t{1} << 56;

int64_t Times(int64_t a, int64_t b) {
  int64_t product;
  Require(!__builtin_mul_overflow(a, b, &product) && product <= kLargest, "attention is too large");
  return product;
}

class AttentionReader {
 public:
  AttentionReader(Attention& p, std::initializer_list<Buffer> sides,
                  xla::ffi::Span<const int64_t> program)
      : p_(p), sides_(sides), next_(program.begin()), end_(program.end()) {}

  void Read(Buffer q, Buffer k, Buffer v, Buffer out, Buffer totals) {
    p_.group_axes = Word(0, kMaxAttentionAxes), p_.axes = Word(p_.group_axes, kMaxAttentionAxes);
    for (int axis = 0; axis < p_.axes; ++axis) {
      int64_t& count = axis < p_.group_axes ? p_.groups : p_.rows;
      count = Times(count, p_.shape[axis] = Word(1, kLargest));
    }
    p_.keys = Word(1, INT32_MAX), p_.width = Word(1, INT32_MAX),
    p_.value_width = Word(1, INT32_MAX);
    Times(Times(p_.groups, p_.rows), p_.keys);
    p_.scale = Float(), p_.empty_rows_are_zero = Word(0, 1), p_.feeds_gradient = Word(0, 1);
    p_.side_count = Word(0, kMaxSideArrays);
    const int tests = Word(0, kMaxTests);
    p_.score_steps = Word(0, kMaxScoreSteps), p_.step_count = Word(p_.score_steps, kMaxScoreSteps);
    for (int i = 0; i < p_.side_count; ++i) p_.sides[i] = Side();
    for (int i = 0; i < tests; ++i) p_.tests[i] = ReadTest();
    for (int i = 0; i < p_.step_count; ++i) p_.steps[i] = ReadStep(tests, i < p_.score_steps);

    p_.q = Layout("q", q, kFloats, p_.width);
    p_.k = Layout("k", k, kFloats, p_.width), p_.v = Layout("v", v, kFloats, p_.value_width);
    Require(IsByKey(p_.k) && IsByKey(p_.v), "the rows of a group must share k and v");
    p_.out = Whole("out", out, p_.rows, p_.value_width);
    p_.totals = Whole("totals", totals, p_.rows, 2);
    Require(p_.out.data && (p_.totals.data || !p_.feeds_gradient), "attention lacks a result");
  }

  Spread Layout(const char* name, Buffer buffer, Types types, int64_t width) {
    const DataType given = buffer.element_type();
    const bool is_byte = given == DataType::PRED || given == DataType::U8;
    const auto type = std::find_if(types.begin(), types.end(), [&](Type option) {
      return XlaType(option) == (is_byte ? DataType::S8 : given);
    });
    if (type == types.end()) throw std::invalid_argument(std::string(name) + " has a wrong type");
    Spread array = Strides(0);
    array.data = buffer.untyped_data(), array.type = *type;
    int64_t reach = array.offset + Times(p_.keys - 1, array.key_stride) + width;
    for (int axis = 0; axis < p_.axes; ++axis) {
      reach += Times(p_.shape[axis] - 1, array.strides[axis]);
    }
    if (reach > static_cast<int64_t>(buffer.element_count())) {
      throw std::invalid_argument(std::string(name) + " is too small for its strides");
    }
    return array;
  }

  // A result, with `lines` of `width` for each group. It may be absent.
  Spread Whole(const char* name, Buffer buffer, int64_t lines, int64_t width) {
    if (buffer.element_count() == 0) return Strides(0);
    if (static_cast<int64_t>(buffer.element_count()) != Times(Times(p_.groups, lines), width)) {
      throw std::invalid_argument(std::string(name) + " has a wrong size");
    }
    return Layout(name, buffer, {Type::kF32}, width);
  }

  void Finish() const { Require(next_ == end_, "attention's program is too long"); }

 private:
  int64_t Word(int64_t low, int64_t high) {
    Require(next_ < end_, "attention's program ends too soon");
    Require(low <= *next_ && *next_ <= high, "a number in attention's program is out of range");
    return *next_++;
  }

  float Float() {
    const uint32_t bits = Word(0, UINT32_MAX);
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  Buffer SideOperand(int64_t number) const { return sides_.begin()[number]; }

  Spread Strides(int64_t least_offset) {
    Spread array;
    array.offset = Word(least_offset, kLargest);
    for (int axis = 0; axis < p_.axes; ++axis) {
      Times(p_.shape[axis], array.strides[axis] = Word(0, kLargest));
    }
    Times(p_.keys, array.key_stride = Word(0, kLargest));
    for (int64_t starts = Word(0, sides_.size()); starts > 0; --starts) {
      const Buffer scalar = SideOperand(Word(0, sides_.size() - 1));
      Require(scalar.element_type() == DataType::S32 && scalar.element_count() == 1,
              "a start must be one s32");
      const int64_t start = *static_cast<const int32_t*>(scalar.untyped_data());
      const int64_t last = Word(0, kLargest);
      array.offset += Times(std::clamp<int64_t>(start, 0, last), Word(0, kLargest));
    }
    return array;
  }

  Spread Side() {
    const int64_t number = Word(-1, sides_.size() - 1);
    Spread array =
        number < 0 ? Strides(-kLargest) : Layout("a side", SideOperand(number), kSideTypes, 1);
    if (number < 0) array.type = Type::kI32;
    Require(array.key_stride <= 1, "the keys of a side must be neighbours");
    return array;
  }

  int SideNumber() { return Word(-1, p_.side_count - 1); }

  bool IsByKey(const Spread& array) const {
    return std::all_of(array.strides + p_.group_axes, array.strides + p_.axes,
                       [](int64_t stride) { return stride == 0; });
  }
  bool IsByKey(int side, Type type) const {
    return side >= 0 && p_.sides[side].type == type && p_.sides[side].key_stride == 1 &&
           IsByKey(p_.sides[side]);
  }
  bool IsByRow(int side, Type type) const {
    return side >= 0 && p_.sides[side].type == type && p_.sides[side].key_stride == 0;
  }
  bool IsPlain(int side) const { return side >= 0 && p_.sides[side].type != Type::kI32; }

  Test ReadTest() {
    const Test test = {SideNumber(), SideNumber(), SideNumber(), Word(0, 1) != 0, Word(0, 1) != 0};
    Require(test.low < 0 ? IsPlain(test.array)
                         : IsByKey(test.array, Type::kI32) && IsByRow(test.low, Type::kI32) &&
                               IsByRow(test.high, Type::kI32),
            "a test of attention has wrong sides");
    return test;
  }

  ScoreStep ReadStep(int tests, bool is_of_scores) {
    ScoreStep step;
    step.operation =
        static_cast<ScoreOperation>(Word(0, static_cast<int>(ScoreOperation::kAddToHidden)));
    step.value = Float();
    step.array = SideNumber(), step.origin = SideNumber(), step.slope = SideNumber();
    step.first_test = Word(0, tests), step.end_test = Word(step.first_test, tests);
    bool fits = is_of_scores, has_tests = false;
    switch (step.operation) {
      case ScoreOperation::kScale:
        fits = true;
        break;
      case ScoreOperation::kTanh:
        fits &= ++tanhs_ == 1;
        break;
      case ScoreOperation::kAdd:
        fits &= IsPlain(step.array);
        break;
      case ScoreOperation::kMultiply:
        fits = IsPlain(step.array);
        break;
      case ScoreOperation::kAddDistance:
      case ScoreOperation::kAddAbsDistance: {
        const Type type = IsByKey(step.array, Type::kI32) ? Type::kI32 : Type::kF32;
        fits &= IsByKey(step.array, type) && IsByRow(step.origin, type) &&
                IsByRow(step.slope, Type::kF32);
        break;
      }
      case ScoreOperation::kReplaceHidden:
        fits |= step.value == 0;
        [[fallthrough]];
      case ScoreOperation::kAddToHidden:
        has_tests = true;
        break;
    }
    Require(fits && has_tests == (step.first_test < step.end_test) &&
                !(has_tests && p_.tests[step.end_test - 1].or_next),
            "attention has a bad step");
    return step;
  }

  Attention& p_;
  const std::initializer_list<Buffer> sides_;
  const int64_t *next_, *const end_;
  int tanhs_ = 0;
};

}  // namespace

Attention CheckAttention(Buffer q, Buffer k, Buffer v, BFC_SIDES(Buffer), Result out, Result totals,
                         xla::ffi::Span<const int64_t> program) {
  Attention p;
  const std::initializer_list<Buffer> sides = {BFC_SIDES()};
  AttentionReader reader(p, sides, program);
  reader.Read(q, k, v, *out, *totals);
  reader.Finish();
  return p;
}

AttentionGradient CheckAttentionGradient(Buffer q, Buffer k, Buffer v, BFC_SIDES(Buffer),
                                         Buffer out, Buffer totals, Buffer d_out, Result d_q,
                                         Result d_k, Result d_v,
                                         xla::ffi::Span<const int64_t> program) {
  AttentionGradient p;
  const std::initializer_list<Buffer> sides = {BFC_SIDES()};
  AttentionReader reader(p, sides, program);
  reader.Read(q, k, v, out, totals);
  Require(p.feeds_gradient, "a gradient needs the totals that attention computed for it");
  p.d_out = reader.Layout("d_out", d_out, kFloats, p.value_width);
  p.d_q = reader.Whole("d_q", *d_q, p.rows, p.width);
  p.d_k = reader.Whole("d_k", *d_k, p.keys, p.width);
  p.d_v = reader.Whole("d_v", *d_v, p.keys, p.value_width);
  reader.Finish();
  return p;
}

}  // namespace bfc::ffi
