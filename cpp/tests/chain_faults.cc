#include "tests/chain_faults.h"

namespace bfc::tests {
namespace {

constexpr int64_t kSize = 12, kHuge = int64_t{1} << 62;
// The buffers of every call here. Each has `kSize` elements, and the integers are all 1.
constexpr View kIn = {0}, kInts = {1, Type::kI32}, kOut = {2}, kArena = {3, Type::kI32};
constexpr const char *kOutside = "outside its buffer", *kRange = "out of range";

class Faults {
 public:
  Faults() {
    OfCalls(), OfSteps(), OfLoops(), OfPlaces(), OfRows(), OfInstructions(), OfProducts();
    OfSplits(), OfOtherTargets();
  }

  std::vector<ChainFault> all;

 private:
  ChainCall& Add(const char* message, const char* steps, const Words& program) {
    all.push_back({message, {{&in_, &ints_}, {&out_, &arena_}, steps, {true, program}}});
    return all.back().call;
  }

  // With the defaults, these are valid.
  static Words Copy(const Words& from = {At(kIn), 4, 1}, const Words& to = {At(kOut), 4, 1},
                    const Words& shape = {3, 4}) {
    return tests::Copy(shape, from, to);
  }
  static Words Matrix(View view, int64_t row_stride = 3, int64_t column_stride = 1) {
    return {At(view), 0, 0, row_stride, column_stride};
  }
  static Words Dense(const Words& x = Shaped(At(kIn), {4, 3}), const Words& attributes = {0, 0},
                     View out = kOut) {
    return {x, Shaped(At(kIn), {3, 3}), Absent(), Absent(), Shaped(At(out), {1, 4, 3}), attributes};
  }

  void OfCalls() {
    Add("needs its arena", "rows", Copy()).results.clear();
    Add("no buffer of this type", "rows", Copy()).first_has_four_bits = true;
    Add("ends too soon", "", {}).program.all.clear();
    Add(kRange, "rows", Copy()).program.all[0] = 2;
  }

  void OfSteps() {
    for (const char* steps : {"row", "rowsx", " rows", "+rows", "bias_add", "chain"}) {
      Add("no such step", steps, Copy());
    }
    Add("run alone", "rows+dense", {Copy(), Dense()});
    Add("run alone", "dense+rows", {Dense(), Copy()});
    Add("longer than its steps", "rows", {Copy(), 0});
    Add("longer than its steps", "", Copy());
    Add("ends too soon", "rows rows", Copy());
    Add("ends too soon", "rows", Copy()).program.all.pop_back();
    Add(kRange, "ahead", ReadAhead::kMost + 1);
    Add(kRange, "ahead", {1, At(kIn), -1});
  }

  void OfLoops() {
    const Words loop = {Address(kArena), 2, false};
    Add("run alone", "loop+dense end", {loop, Dense()});
    Add("run alone", "loop dense+end", {loop, Dense()});
    Add("has no end", "loop rows", {loop, Copy()});
    Add("has no end", "loop loop rows end", {loop, loop, Copy()});
    Add("has not begun", "rows end", Copy());
    Add("has not begun", "loop rows end end", {loop, Copy()});
    const auto add = [this](const char* message, const Words& head) {
      Add(message, "loop rows end", {head, Copy()});
    };
    add("counter must be an s32", {Address(kOut), 2, false});
    add("counter must be an s32", {Address(kArena, kSize), 2, false});
    add(kRange, {Address(kInts), 2, false});  // The counter would be written to an operand.
    add(kRange, {Address(kArena), 0, false});
    add(kRange, {Address(kArena), int64_t{INT32_MAX} + 1, false});
    add(kRange, {Address(kArena), 2, 2});
    // Only the last round goes too far.
    Add(kOutside, "loop rows end",
        {{Address(kArena), 4, false},
         Copy({At(kIn), 0, 1}, {Moving(kOut, Address(kArena), 3, 4), 0, 1}, {1, 4})});
  }

  void OfPlaces() {
    const auto add = [this](const char* message, const Words& place) {
      Add(message, "rows", Copy({place, 0, 0}));
    };
    for (int64_t buffer : {-1, 4}) add(kRange, At({buffer}));
    for (int type : {-1, static_cast<int>(Type::kU8) + 1}) add(kRange, {0, type, 0, 0});
    for (int64_t offset : {int64_t{-1}, kSize + 1, kHuge}) add(kRange, At(kIn, offset));
    for (int64_t starts : {int64_t{-1}, kHuge}) add(kRange, {Address(kIn), starts});
    add(kOutside, At(kIn, kSize));
    add("start must be an s32", Moving(kIn, Address(kIn), 1, 1));
    add("start must be an s32", Moving(kIn, Address(kInts, kSize), 1, 1));
    add(kOutside, Moving(kIn, Address(kInts), -1, 1));
    for (int64_t stride : {int64_t{-1}, kSize + 1}) {
      add(kOutside, Moving(kIn, Address(kInts), 1, stride));
    }
    const Words far = {Address(kInts), 1, kHuge};
    add(kOutside, {Address(kIn), 4, far, far, far, far});         // Their sum wraps around to zero.
    Add(kRange, "rows", Copy({At(kIn), 4, 1}, {At(kIn), 4, 1}));  // It stores to an operand.
  }

  void OfRows() {
    for (int rank : {1, kMaxRowRank + 1}) Add(kRange, "rows", Copy()).program.all[1] = rank;
    const Words repeated = {At(kIn), 0, 0}, one = {At(kOut), 0, 0};
    Add("must not be empty", "rows", Copy(repeated, one, {3, 0}));
    Add(kOutside, "rows", Copy(repeated, one, {-3, -4}));
    Add(kOutside, "rows", Copy(repeated, one, {kHuge + 1, 4}));
    Add("too large", "rows", Copy(repeated, one, {1, INT64_MAX}));  // It has no room to round up.
    Add(kRange, "rows", {2, 3, 4, kHuge, 0});                       // accesses
    Add(kRange, "rows", {2, 3, 4, 1, 2});                           // loads
    Add(kRange, "rows", {2, 3, 4, 0, 0, kHuge});
    Add("takes no f64", "rows", Copy({At({0, Type::kF64}), 0, 0}));
    Add(kOutside, "rows", Copy({At(kIn, 1), 4, 1}));
    Add(kOutside, "rows", Copy({At(kIn, 8), -4, 1}));
    Add(kOutside, "rows", Copy({At(kIn), 0, kHuge}, one, {1, 5}));
    Add(kOutside, "rows", Copy(repeated, {At(kOut), 5, 1}));
    Add("reduced row is too long", "rows",
        Rows({1, kMaxReducedWidth + 1}, {repeated}, {},
             {Do(Operation::kLoad, 0, 0), Do(Operation::kLargest, 1, 0)}));
  }

  // Register 0 has been written, access 0 is a load, and access 1 a store.
  void OfInstructions() {
    for (const Words& bad : std::initializer_list<Words>{{-1, 1, 0, 0, 0},
                                                         {1000, 1, 0, 0, 0},
                                                         Do(Operation::kConstant, -1, 0),
                                                         Do(Operation::kConstant, kMaxRegisters, 0),
                                                         Do(Operation::kLoad, 1, -1),
                                                         Do(Operation::kLoad, 1, 1),
                                                         Do(Operation::kStore, 0, 0),
                                                         Do(Operation::kStore, 2, 0),
                                                         Do(Operation::kStore, 1, 2),
                                                         Do(Operation::kSqrt, 0, 0),
                                                         Do(Operation::kSqrt, 1, -1),
                                                         Do(Operation::kSqrt, 1, kMaxRegisters),
                                                         Do(Operation::kAdd, 1, 0, 2),
                                                         Do(Operation::kSelect, 1, 0, 0, 2),
                                                         Do(Operation::kMultiplyAdd, 1, 0, 0, 2)}) {
      Add("bad instruction", "rows",
          Rows({3, 4}, {{At(kIn), 4, 1}}, {{At(kOut), 4, 1}}, {Do(Operation::kLoad, 0, 0), bad}));
    }
  }

  void OfProducts() {
    const Words sizes = {1, 1, 4, 3, 3}, in = Matrix(kIn), out = Matrix(kOut);
    const Words repeated = Matrix(kIn, 0, 0);
    Add(kRange, "product", {{1, 1, 4, 0, 3}, in, in, out, false});
    Add("too large", "product",
        {{1 << 24, 1 << 24, 1, 1, 1}, repeated, repeated, Matrix(kOut, 0), false});
    Add(kOutside, "product", {INT32_MAX, INT32_MAX, INT32_MAX, 1, 1});
    Add("only f32", "product", {sizes, Matrix({0, Type::kBF16}), in, out, false});
    Add(kOutside, "product", {sizes, Matrix(kIn, 4), in, out, false});
    Add(kOutside, "product", {sizes, in, Matrix(kIn, 5), out, false});
    Add(kOutside, "product", {sizes, in, in, Matrix(kOut, 4), false});
    Add(kOutside, "product", {sizes, in, in, out, true, Matrix(kIn, 4)});
    Add(kOutside, "product", {{1, 2, 4, 3, 3}, {At(kIn), 0, 1, 3, 1}, in, out, false});
    Add(kRange, "product", {sizes, in, in, in, false});
    Add(kRange, "product", {sizes, in, in, out, 2, in});
    Add("must have rows", "product", {sizes, in, in, Matrix(kOut, 1, 4), false});
    Add("must have rows", "product", {sizes, in, in, out, true, repeated});
  }

  // These reach the caller from whichever thread finds them.
  void OfSplits() {
    const auto add = [this](const char* message, const std::string& steps, const Words& program) {
      auto& call = Add(message, ("split " + steps).c_str(), Split(3, 3, 8, steps, program));
      call.program.all[0] = false;  // It is not brief.
      return call.program.all.data() + 1;
    };
    const auto copy = [](int axis, const Words& to = {At(kOut), 4, 1}) {
      return tests::Copy({3, 4}, {At(kIn), 4, 1}, to, axis);
    };
    // The rows, the shares, the threads, the thread's own bytes, the letters and the words.
    const std::pair<int, int64_t> changes[] = {{0, 0},     {1, 0},  {1, 4}, {2, 0},  {3, -1},
                                               {3, kHuge}, {4, -1}, {4, 5}, {5, -1}, {5, 1000}};
    for (const auto& [word, value] : changes) add(kRange, "rows", copy(0))[word] = value;
    for (int axis : {-2, 2}) add(kRange, "rows", copy(axis));
    add(kRange, "product", {{1, 1, 3, 3, 3}, 3, Matrix(kIn), Matrix(kIn), Matrix(kOut), false});
    add("axis of another size", "rows", copy(1));
    add(kOutside, "rows", copy(0, {At({4}), 0, 1}));  // Its own buffer has two elements.
    add(kRange, "rows", copy(0, {At({5}), 0, 0}));
    add("ends too soon", "rows rows", copy(0));
    add("longer than its steps", "rows", {copy(0), 0});
    add("has no end", "loop rows", {{Address({4, Type::kI32}), 2, false}, copy(0)});
    add("a split holds only", "dense", Dense());
    add("a split holds only", "split", Split(3, 1, 0, "", {}));
    Add("run alone", "dense+split", {Dense(), Split(3, 1, 0, "", {})});
  }

  void OfOtherTargets() {
    const Words x = Shaped(At(kIn), {4, 3}), none = Absent();
    Add(kOutside, "dense", Dense(Shaped(At(kIn, 1), {4, 3})));
    Add(kOutside, "dense", Dense(Shaped(At({0, Type::kF64}), {4, 3})));
    Add(kOutside, "dense", Dense(Shaped(At(kIn), {-4, -3})));
    Add(kOutside, "dense", Dense(Shaped(At(kIn), {kHuge, 4, 3})));
    Add(kRange, "dense", Dense({At(kIn), -1}));
    Add(kRange, "dense", Dense({At(kIn), kHuge}));
    Add(kRange, "dense", Dense(x, {2, 0}));
    Add(kRange, "dense", Dense(x, {0, int64_t{1} << 32}));
    Add(kRange, "dense", Dense(x, {0, 0}, kIn));
    // The target's own checks run too.
    Add("w must have shape", "dense", Dense(Shaped(At(kIn), {4, 2})));
    Add("activation is not supported", "dense", Dense(x, {0, 99}));
    const Words three = {none, none, none},
                start = {three, three, three, none, Shaped(At(kOut), 0), 0};
    Add(kRange, "quantized_v2", {start, sizeof(QuantizedProduct::table) + 1});
    Add(kRange, "quantized_v2", {start, 1, 128});
  }

  const Array in_{Type::kF32, kSize}, ints_{Type::kI32, std::vector<double>(kSize, 1)};
  const Array out_{Type::kF32, kSize}, arena_{Type::kI32, kSize};
};

}  // namespace

const std::vector<ChainFault>& ChainFaults() {
  static const Faults faults;
  return faults.all;
}

}  // namespace bfc::tests
