#include "tests/chain_examples.h"

#include <algorithm>

namespace bfc::tests {

View ChainExample::Operand(Type type, const std::vector<double>& values) {
  call.operands.push_back(arrays.emplace_back(std::make_unique<Array>(type, values)).get());
  return {static_cast<int64_t>(call.operands.size()) - 1, type};
}

View ChainExample::Result(Type type, int64_t size) {
  call.results.push_back(arrays.emplace_back(std::make_unique<Array>(type, size)).get());
  return {static_cast<int64_t>(call.operands.size() + call.results.size()) - 1, type};
}

namespace {

using Values = std::vector<double>;

Values Integers(int64_t count, uint64_t seed) {
  Random random(seed);
  Values values(count);
  for (double& value : values) value = random.Between(-2, 2);
  return values;
}

Values Times(const Values& x, const Values& w, int64_t depth) {
  const int64_t rows = x.size() / depth, columns = w.size() / depth;
  Values out(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      out[i] += x[i / columns * depth + k] * w[k * columns + i % columns];
    }
  }
  return out;
}

Words Dense(const Words& x, const Words& w, const Words& out, int64_t rows, int64_t depth,
            int64_t columns) {
  return {Shaped(x, {rows, depth}),
          Shaped(w, {depth, columns}),
          Absent(),
          Absent(),
          Shaped(out, {1, rows, columns}),
          false,
          0};
}

// A matrix of a strided product of one group, with rows of this length.
Words Matrix(const Words& place, int64_t row_stride) { return {place, 0, 0, row_stride, 1}; }

// Both kinds of product side by side, into the arena. A row program then joins their results.
ChainExample Layer(int64_t rows, int64_t depth, int64_t columns, bool is_brief) {
  ChainExample e;
  e.name = "products side by side";
  const int64_t size = rows * columns;
  const Values xs = Integers(rows * depth, 1), ws = Integers(depth * columns, 2);
  const Values vs = Integers(depth * columns, 3);
  const View x = e.Operand(Type::kF32, xs), w = e.Operand(Type::kBF16, ws);
  const View v = e.Operand(Type::kF32, vs), out = e.Result(Type::kF32, size);
  const View arena = {e.Result(Type::kU8, 4 * size * sizeof(float)).buffer};
  const auto strided = [&](int64_t offset) -> Words {
    return {{1, 1, rows, depth, columns},
            Matrix(At(x), depth),
            Matrix(At(v), columns),
            Matrix(At(arena, offset), columns),
            false};
  };
  const auto part = [&](int64_t i) -> Words { return {At(arena, i * size), columns, 1}; };
  e.call.steps = "ahead dense+product+dense+product rows";
  e.call.program = {
      is_brief,
      {1, At(w), 2 * depth * columns},
      Dense(At(x), At(w), At(arena), rows, depth, columns),
      strided(size),
      Dense(At(x), At(v), At(arena, 2 * size), rows, depth, columns),
      strided(3 * size),
      Rows({rows, columns}, {part(0), part(1), part(2), part(3)}, {{At(out), columns, 1}},
           {Do(Operation::kLoad, 0, 0), Do(Operation::kLoad, 1, 1), Do(Operation::kLoad, 2, 2),
            Do(Operation::kLoad, 3, 3), Do(Operation::kMultiplyAdd, 4, 0, 1, 2),
            Do(Operation::kAdd, 0, 4, 3), Do(Operation::kStore, 4, 0)})};
  const Values a = Times(xs, ws, depth), b = Times(xs, vs, depth);
  for (int64_t i = 0; i < size; ++i) e.expected.push_back(a[i] * b[i] + 2 * b[i]);
  return e;
}

// Rows of whole vectors are read and written where they lie, and others through registers.
ChainExample Reduction(int64_t width) {
  ChainExample e;
  e.name = "a reduction of " + std::to_string(width);
  const Values xs = Integers(6 * width, 1), biases = Integers(width, 2);
  const View x = e.Operand(Type::kF32, xs), bias = e.Operand(Type::kF16, biases);
  const View out = e.Result(Type::kF32, 6 * width);
  e.Result(Type::kU8, 0);
  e.call.steps = "rows";
  e.call.program = {
      true, Rows({2, 3, width}, {{At(x), 3 * width, width, 1}, {At(bias), 0, 0, 1}},
                 {{At(out), 3 * width, width, 1}},
                 {Do(Operation::kLoad, 0, 0), Do(Operation::kSum, 1, 0), Do(Operation::kLoad, 2, 1),
                  Do(Operation::kConstant, 3, 0x40000000),  // 2.0f
                  Do(Operation::kSubtract, 4, 0, 1), Do(Operation::kMultiplyAdd, 0, 4, 3, 2),
                  Do(Operation::kStore, 2, 0)})};
  for (int64_t i = 0; i < 6 * width; ++i) {
    double sum = 0;
    for (int64_t k = 0; k < width; ++k) sum += xs[i - i % width + k];
    e.expected.push_back((xs[i] - sum) * 2 + biases[i % width]);
  }
  return e;
}

Words CopyRow(const Words& from, const Words& to, int64_t count) {
  return Copy({1, count}, {from, 0, 1}, {to, 0, 1});
}

// h = h . w + xs[t], kept for each t. An outer loop runs through the sequence twice.
ChainExample Recurrence(bool is_reversed) {
  constexpr int64_t kLength = 3, kWidth = 5;
  ChainExample e;
  e.name = is_reversed ? "a reversed loop" : "a loop";
  const Values xs = Integers(kLength * kWidth, 1), ws = Integers(kWidth * kWidth, 2);
  Values state = Integers(kWidth, 3);
  const View x = e.Operand(Type::kF32, xs), w = e.Operand(Type::kF32, ws);
  const View first = e.Operand(Type::kF32, state), out = e.Result(Type::kF32, xs.size());
  const View h = {e.Result(Type::kU8, (kWidth + 2) * sizeof(float)).buffer};
  const View counters = {h.buffer, Type::kI32};
  const Words outer = Address(counters, kWidth), t = Address(counters, kWidth + 1);
  const Words row = Moving(out, t, kLength - 1, kWidth);
  e.call.steps = "rows loop loop product rows end end";
  e.call.program = {true,
                    CopyRow(At(first), At(h), kWidth),
                    {outer, 2, false},
                    {t, kLength, is_reversed},
                    {{1, 1, 1, kWidth, kWidth},
                     Matrix(At(h), 0),
                     Matrix(At(w), kWidth),
                     Matrix(row, 0),
                     true,
                     Matrix(Moving(x, t, kLength - 1, kWidth), 0)},
                    CopyRow(row, At(h), kWidth)};
  e.expected.resize(xs.size());
  for (int64_t round = 0; round < 2 * kLength; ++round) {
    const int64_t at = (is_reversed ? kLength - 1 - round % kLength : round % kLength) * kWidth;
    state = Times(state, ws, kWidth);
    for (int64_t i = 0; i < kWidth; ++i) e.expected[at + i] = state[i] += xs[at + i];
  }
  return e;
}

// h = h . ws[t] for a batch. A loop must check a dense product again whenever its weights move.
// Or the loop lies in a split, where each thread has the counter and a temporary of its own.
ChainExample Stack(bool is_split) {
  constexpr int64_t kLayers = 3, kRows = 7, kWidth = 4, kSize = kRows * kWidth;
  ChainExample e;
  e.name = is_split ? "a split loop" : "a loop over dense layers";
  const Values ws = Integers(kLayers * kWidth * kWidth, 1);
  e.expected = Integers(kSize, 2);
  const View x = e.Operand(Type::kF32, e.expected), w = e.Operand(Type::kF32, ws);
  const View h = e.Result(Type::kF32, kSize);
  constexpr int64_t kBytes = (kSize + 1) * sizeof(float);
  const View next = {e.Result(Type::kU8, is_split ? 0 : kBytes).buffer + is_split};
  const Words t = Address({next.buffer, Type::kI32}, kSize), loop = {t, kLayers, false};
  const Words layer = Moving(w, t, kLayers - 1, kWidth * kWidth);
  const auto copy = [&](View from, const Words& split_axis) {
    return Copy({kRows, kWidth}, {At(from), kWidth, 1}, {At(h), kWidth, 1}, split_axis);
  };
  if (is_split) {
    const std::string steps = "loop product rows end";
    const Words product = {{1, 1, kRows, kWidth, kWidth}, 2,
                           Matrix(At(h), kWidth),         Matrix(layer, kWidth),
                           Matrix(At(next), kWidth),      false};
    e.call.steps = "rows split " + steps + " rows";
    e.call.program = {false, copy(x, {}),
                      Split(kRows, 3, kBytes, steps, {loop, product, copy(next, 0)}), copy(h, {})};
  } else {
    e.call.steps = "rows loop dense rows end";
    e.call.program = {true, copy(x, {}), loop, Dense(At(h), layer, At(next), kRows, kWidth, kWidth),
                      copy(next, {})};
  }
  for (auto first = ws.begin(); first != ws.end(); first += kWidth * kWidth) {
    e.expected = Times(e.expected, Values(first, first + kWidth * kWidth), kWidth);
  }
  return e;
}

// As in `dynamic_slice`, a start that is out of range is clamped.
ChainExample Slices() {
  ChainExample e;
  e.name = "clamped starts";
  const View table = e.Operand(Type::kF32, {0, 1, 10, 11, 20, 21});
  const View starts = e.Operand(Type::kI32, {INT32_MIN, 1, INT32_MAX});
  const View out = e.Result(Type::kF32, 6);
  e.Result(Type::kU8, 0);
  const auto slice = [&](int64_t i) {
    return CopyRow(Moving(table, Address(starts, i), 2, 2), At(out, 4 - 2 * i), 2);
  };
  e.call.steps = "rows rows rows";
  e.call.program = {true, slice(0), slice(1), slice(2)};
  e.expected = {20, 21, 10, 11, 0, 1};
  return e;
}

// XLA passes a cache as two operands and as the result that updates one of them in place. The step
// after the update must still read the old values from the other.
ChainExample UpdateInPlace() {
  ChainExample e;
  e.name = "an operand that is overwritten";
  const View index = e.Operand(Type::kI32, {1, 7}), rows = e.Operand(Type::kF32, {8, 9, 5, 5});
  const View cache = e.Operand(Type::kF32, {0, 1, 2, 3, 4, 5}), old = {cache.buffer + 1};
  e.call.operands.push_back(e.call.operands.back());
  const View out = e.Result(Type::kF32, 12), updated = {out.buffer + 1};
  e.call.results.push_back(e.call.operands.back());
  e.Result(Type::kU8, 0);
  e.call.steps = "set_rows rows rows";
  e.call.program = {true,
                    {Shaped(At(cache), {3, 2}), Shaped(At(index), 2), Shaped(At(rows), {2, 2}),
                     Shaped(At(updated), {3, 2})},
                    CopyRow(At(old), At(out), 6),
                    CopyRow(At(updated), At(out, 6), 6)};
  e.expected = {0, 1, 2, 3, 4, 5, 0, 1, 8, 9, 4, 5};
  return e;
}

// Each of the other targets multiplies ones by threes, and those with a scale double that.
ChainExample OtherTargets() {
  constexpr int64_t kDepth = kBlock, kColumns = kPanel, kWords = 8;
  ChainExample e;
  e.name = "the other targets";
  const View floats = e.Operand(Type::kF32, Values(kDepth, 1));
  const View bytes = e.Operand(Type::kI8, Values(kDepth, 1));
  const View codes = e.Operand(Type::kI8, Values(kDepth * kColumns, 3));
  const View scales = e.Operand(Type::kF32, Values(kColumns, 2));
  const View zeros = e.Operand(Type::kI32, Values(kDepth, 0));
  const View results = e.Result(Type::kF32, 6 * kColumns);
  e.Result(Type::kU8, 0);
  const Words x = Shaped(At(floats), {1, kDepth}), x8 = Shaped(At(bytes), {1, kDepth});
  const Words w = Shaped(At(codes), {kDepth, kColumns}), index = Shaped(At(zeros), 1);
  const Words scale = Shaped(At(scales), kColumns), none = Absent();
  const Words panel_scale = Shaped(At(scales), {1, 1, kPanel});
  const auto out = [&](int64_t i) { return Shaped(At(results, i * kColumns), {1, 1, kColumns}); };
  const Words eight = {0, 0, 0, 0, 0, 0, 0, 0}, table = {16, eight, eight};
  e.call.steps = "interleaved scaled int8+int8_zero_points quantized+quantized_v2";
  e.call.program = {
      true,
      {x, Shaped(At(codes), {kDepth, 1, kColumns}), index, out(0), 1, false},
      {x, w, index, Shaped(At(zeros), {1, kDepth}), Shaped(At(scales), {1, kColumns}), none, out(1),
       8, false, false},
      {x8, w, index, none, scale, out(2), false, 0, 0},
      {x8, w, none, none, scale, Shaped(At(zeros), 1), Shaped(At(zeros), {1, kColumns}), none,
       out(3), false, 0, 0},
      {x, Shaped(At({codes.buffer, Type::kI32}), {1, kWords, kPanel}), panel_scale, none, index,
       none, out(4), 8, 0, false, false, 0},
      {x, Shaped(At({codes.buffer, Type::kU8}), {1, kWords, 4 * kPanel}), panel_scale, none, none,
       none, none, none, none, none, out(5), kBytePacking, table, false, kBlock, false, false, 0}};
  e.expected.assign(6 * kColumns, 2 * 3 * kDepth);
  std::fill_n(e.expected.begin(), kColumns, 3 * kDepth);
  return e;
}

// Windows of two taps over one channel of four pixels, with one pixel of padding ahead.
ChainExample Images() {
  ChainExample e;
  e.name = "images";
  const View pixels = e.Operand(Type::kF32, {1, 3, 2, 4}), taps = e.Operand(Type::kF32, {10, 1});
  const View results = e.Result(Type::kF32, 14);
  e.Result(Type::kU8, 0);
  const Words x = Shaped(At(pixels), {1, 4, 1}), none = Absent(), windows = {5, 2, 1, 1, 1, 1};
  const auto out = [&](int64_t i) { return Shaped(At(results, 4 * i), {1, 4, 1}); };
  constexpr int64_t kTwo = int64_t{1} << 62;  // as a float64
  e.call.steps = "convolution max_pool max_pool_gradient weight_gradient";
  e.call.program = {
      true,
      {x, Shaped(At(taps), 2), none, none, none, none, out(0), windows, {4, 0, 1, 1, 1}, 1, 0},
      {x, out(1), windows, kTwo},
      {x, x, out(2), windows},
      {x, x, Shaped(At(results, 12), 2), windows, 1}};
  e.expected = {1, 13, 32, 24, 2, 3, 3, 4, 1, 5, 0, 4, 17, 30};
  return e;
}

// Two queries of zeros, so each takes the mean of the values that a mask lets it see. The gradient
// goes to the arena.
ChainExample MaskedAttention() {
  constexpr int64_t kOne = 0x3f800000, kMinusInfinity = 0xff800000;  // as float32
  ChainExample e;
  e.name = "attention";
  const Words q = Shaped(At(e.Operand(Type::kF32, Values(4, 0))), 4);
  const Words k = Shaped(At(e.Operand(Type::kBF16, Integers(8, 1))), 8);
  const Words v = Shaped(At(e.Operand(Type::kF32, {1, 2, 3, 4, 5, 6, 7, 8})), 8);
  const Words mask = Shaped(At(e.Operand(Type::kI8, {1, 1, 0, 0, 1, 1, 1, 1})), 8);
  const Words out = Shaped(At(e.Result(Type::kF32, 4)), 4);
  const View arena = e.Result(Type::kF32, 24);
  const Words totals = Shaped(At(arena), 4), three = {Absent(), Absent(), Absent()};
  const Words inputs = {q, k, v, mask, Absent(), Absent(), three, three, three};
  // An offset, the strides of rows and of keys, and no starts.
  const Words by_row = {0, 2, 0, 0}, by_key = {0, 0, 2, 0};
  const Words sizes = {0, 1, 2, 4, 2, 2}, counts = {1, 1, 1, 1}, side = {0, 0, 4, 1, 0};
  const Words test = {0, -1, -1, false, false};
  const Words step = {ScoreOperation::kReplaceHidden, kMinusInfinity, -1, -1, -1, 0, 1};
  const Words forward = {sizes, kOne,   false,  true,   counts, side,  test,
                         step,  by_row, by_key, by_key, by_row, by_row};
  const Words backward = {forward, by_row, by_row, by_key, by_key};
  e.call.steps = "attention attention_gradient";
  e.call.program = {true,
                    {inputs, out, totals, forward.all.size(), forward},
                    {inputs, out, totals, out, Shaped(At(arena, 4), 4), Shaped(At(arena, 8), 8),
                     Shaped(At(arena, 16), 8), backward.all.size(), backward}};
  e.expected = {2, 3, 4, 5};
  return e;
}

}  // namespace

std::vector<ChainExample> ChainExamples() {
  std::vector<ChainExample> examples;
  examples.push_back(Layer(3, 10, 19, false));
  for (int64_t width : {7, 32}) examples.push_back(Reduction(width));
  for (bool is_reversed : {false, true}) examples.push_back(Recurrence(is_reversed));
  for (bool is_split : {false, true}) examples.push_back(Stack(is_split));
  for (auto make : {Slices, UpdateInPlace, OtherTargets, Images, MaskedAttention})
    examples.push_back(make());
  return examples;
}

ChainExample LargeChain(bool is_brief) { return Layer(100, 70, 300, is_brief); }

}  // namespace bfc::tests
