#include "ffi/chains.h"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <iterator>
#include <limits>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <unordered_map>

#include "ffi/targets.h"

namespace bfc::ffi {
namespace {

using xla::ffi::DataType;

constexpr int64_t kMaxOwnBytes = 64 << 20;
// Buffers do not bound the sizes of an array that repeats. Below this, none of them overflows.
constexpr int64_t kMaxCount = int64_t{1} << 48;
constexpr const char* kOutside = "a step of the chain reaches outside its buffer";

// a + b * c, for numbers that are not negative.
int64_t Advanced(int64_t a, int64_t b, int64_t c) {
  int64_t product = 0, sum = 0;
  Require(b >= 0 && c >= 0 && !__builtin_mul_overflow(b, c, &product) &&
              !__builtin_add_overflow(a, product, &sum),
          kOutside);
  return sum;
}

struct Memory {
  char* data;
  int64_t bytes;
};

Memory MemoryOf(Buffer buffer) {
  // XLA's headers count a whole byte for each of the narrower types, which it may pack.
  const DataType type = buffer.element_type();
  const bool has_whole_bytes = xla::ffi::ByteWidth(type) > 1 || type == DataType::PRED ||
                               type == DataType::S8 || type == DataType::U8;
  Require(has_whole_bytes, "a chain takes no buffer of this type");
  return {static_cast<char*>(buffer.untyped_data()), static_cast<int64_t>(buffer.size_bytes())};
}

// A scalar that moves an array, as a start of a `dynamic_slice` does.
struct Start {
  const int32_t* scalar;
  int64_t last, bytes;
};

// Where an array starts while its starts are zero, and how many elements its buffer has from the
// furthest that they can move it.
struct Place {
  char* data;
  Type type;
  int64_t room;
  std::vector<Start> starts = {};

  char* Now() const {
    char* moved = data;
    for (const auto& [scalar, last, bytes] : starts)
      moved += std::clamp<int64_t>(*scalar, 0, last) * bytes;
    return moved;
  }
};

// The rows that one thread takes of a `SplitRows`.
struct Share {
  int64_t rows, begin, end;
};

// The logarithm of an element's size in bytes.
int ShiftOf(Type type) {
  return type == Type::kF32 ? 2 : __builtin_ctz(xla::ffi::ByteWidth(XlaType(type)));
}

int Arity(Operation operation) {
  return (operation >= Operation::kStore) + (operation >= Operation::kAdd) +
         (operation >= Operation::kSelect);
}

class Reader {
 public:
  // What is left of a program.
  struct Text {
    std::string_view names;
    const int64_t *next, *end;
  };

  Reader(Text text, std::vector<Memory> memory, int64_t operands)
      : names_(text.names),
        next_(text.next),
        end_(text.end),
        memory_(std::move(memory)),
        operands_(operands) {}

  static Chain Of(std::shared_ptr<Reader> reader) {
    return {[reader]() -> const std::vector<ChainProblem>& { return reader->Next(); }};
  }

  bool IsBrief() { return Word(0, 1); }

  // XLA may pass an array that is updated in place as a second operand too, since it takes a call
  // to read all operands before it writes. Later steps must see the old values there.
  void CopyOverwritten() {
    std::unordered_map<char*, int> readers(2 * memory_.size());  // of each result
    for (size_t i = operands_; i < memory_.size(); ++i) readers[memory_[i].data] = 0;
    for (int64_t i = 0; i < operands_; ++i) {
      if (const auto found = readers.find(memory_[i].data); found != readers.end()) ++found->second;
    }
    for (int64_t i = 0; i < operands_; ++i) {
      auto& [data, bytes] = memory_[i];
      if (const auto found = readers.find(data); found != readers.end() && found->second > 1) {
        data = copies_.emplace_back(data, data + bytes).data();
      }
    }
  }

 private:
  static constexpr int kMaxArguments = 32;

  // A loop keeps its steps, so that later rounds have only to move the arrays that have starts.
  struct Step {
    Text text, rest;
    std::vector<ChainProblem> problems;
    std::vector<Access> accesses;
    int64_t shape[kMaxRowRank];
    std::vector<Place> places;  // of the accesses, or of the products' matrices, in order
    std::vector<std::pair<void*, const Place*>> moves;  // a pointer in a problem, and its place
    bool is_read_again;  // A target's check may read its operands' values.
    enum { kWork, kLoop, kEnd } kind;
    int32_t* counter;  // These three are a loop's.
    int64_t rounds;
    bool is_reversed;
  };

  struct Loop {
    size_t start;
    int64_t round;
  };

  const std::vector<ChainProblem>& Next() {
    for (;;) {
      if (loops_.empty()) position_ = known_ = 0;
      if (position_ == steps_.size()) steps_.push_back(std::make_unique<Step>());
      Step& step = *steps_[position_];
      if (position_++ == known_) {
        ++known_, Read(step, {names_, next_, end_});
      } else if (step.is_read_again) {
        Read(step, step.text);
      }
      names_ = step.rest.names, next_ = step.rest.next;
      for (const auto& [pointer, place] : step.moves) {
        const char* const now = place->Now();
        std::memcpy(pointer, &now, sizeof now);
      }
      if (step.kind == Step::kWork) return step.problems;
      if (step.kind == Step::kLoop) loops_.push_back({position_ - 1, -1});
      Require(!loops_.empty(), "the chain ends a loop that it has not begun");
      auto& [start, round] = loops_.back();
      const Step& loop = *steps_[start];
      if (++round == loop.rounds) {
        loops_.pop_back();
      } else {
        *loop.counter = loop.is_reversed ? loop.rounds - 1 - round : round;
        position_ = start + 1;
      }
    }
  }

  void Read(Step& step, Text text) {
    step_ = &step, step.text = text, step.kind = Step::kWork, step.is_read_again = false;
    step.problems.clear(), step.accesses.clear(), step.places.clear(), step.moves.clear();
    names_ = text.names, next_ = text.next;
    if (names_.empty()) {
      Require(next_ == end_, "the chain's program is longer than its steps");
      Require(loops_.empty(), "a loop of the chain has no end");
    }
    for (bool goes_on = !names_.empty(); goes_on;) {
      size_t length = 0;
      while (length < names_.size() && names_[length] != ' ' && names_[length] != '+') ++length;
      const std::string_view name = names_.substr(0, length);
      goes_on = names_.substr(length, 1) == "+";
      names_.remove_prefix(std::min(length + 1, names_.size()));
      const bool is_product = name != "rows" && name != "loop" && name != "end" && name != "split";
      Require(is_product || (step.problems.empty() && !goes_on),
              "only products run side by side; other steps run alone");
      if (name == "loop") {
        ReadLoop(step);
      } else if (name == "end") {
        step.kind = Step::kEnd;
      } else {
        step.problems.push_back(Problem(name));
      }
    }
    step.rest = {names_, next_, end_};
    ListMoves(step);
  }

  static void ListMoves(Step& step) {
    const Place* place = step.places.data();
    const auto add = [&](void* pointer) {
      if (!place->starts.empty()) step.moves.emplace_back(pointer, place);
      ++place;
    };
    for (Access& access : step.accesses) add(&access.data);
    for (ChainProblem& problem : step.problems) {
      if (auto* const p = std::get_if<StridedProduct>(&problem)) {
        for (Matrices* m : {&p->x, &p->w, &p->out, &p->addend}) {
          if (m->data) add(&m->data);
        }
      }
    }
  }

  void ReadLoop(Step& step) {
    const Place counter = ReadAddress(true);
    Require(counter.type == Type::kI32 && counter.room > 0, "a loop's counter must be an s32");
    step.kind = Step::kLoop, step.counter = reinterpret_cast<int32_t*>(counter.data);
    step.rounds = Word(1, INT32_MAX);
    step.is_reversed = Word(0, 1);
  }

  // Its steps follow, as a program of their own. That has one more buffer, which is each thread's.
  SplitRows Split() {
    SplitRows p;
    p.rows = Word(1, INT32_MAX);
    p.most_shares = Word(1, p.rows), p.most_threads = Word(1, INT32_MAX);
    const int64_t own_bytes = Word(0, kMaxOwnBytes), letters = Word(0, names_.size());
    const int64_t count = Word(0, end_ - next_);
    const Text text = {names_.substr(0, letters), Words(count), next_};
    names_.remove_prefix(std::min<size_t>(letters + 1, names_.size()));
    p.share = [this, text, own_bytes, rows = p.rows](int64_t begin, int64_t end) {
      const auto reader = std::make_shared<Reader>(text, memory_, operands_);
      reader->share_ = {rows, begin, end};
      reader->own_.reset(new Line[own_bytes / sizeof(Line) + 1]);
      reader->memory_.push_back({reader->own_[0].bytes, own_bytes});
      return Of(reader);
    };
    return p;
  }

  // Within a split, each step says which of its axes runs along the rows, or -1.
  int ReadSplitAxis(const int64_t* shape, int rank) {
    const int axis = share_ ? Word(-1, rank - 1) : -1;
    Require(axis < 0 || shape[axis] == share_->rows,
            "a step is split along an axis of another size");
    return axis;
  }

  ChainProblem Problem(std::string_view name) {
    if (name == "rows") return Rows();
    if (name == "product") return Product();
    Require(!share_, "a split holds only loops, row programs and strided products");
    if (name == "split") return Split();
    if (name == "ahead") return Ahead();
    std::optional<ChainProblem> problem;
    ForEachTarget([&](auto target) {
      if constexpr (std::is_constructible_v<ChainProblem, decltype(ProblemOf(target.check))>) {
        if (name == target.name) problem.emplace(Call(target.check));
      }
    });
    Require(problem.has_value(), "a chain has no such step");
    return *std::move(problem);
  }

  // The operands, results and attributes of one of the other targets, in the order of its check.
  template <class Checked, class... Arguments>
  Checked Call(Checked (*check)(Arguments...)) {
    static_assert(sizeof...(Arguments) <= kMaxArguments);
    buffers_used_ = 0;
    step_->is_read_again = true;
    // Braces evaluate their elements in order.
    return std::apply(check, std::tuple<Arguments...>{Argument<Arguments>()...});
  }

  ReadAhead Ahead() {
    ReadAhead p;
    step_->is_read_again = true;
    for (int64_t i = 0, count = Word(0, p.kMost); i < count; ++i) {
      const uintptr_t begin = reinterpret_cast<uintptr_t>(ReadPlace(false).Now());
      p.ranges[i] = {begin, begin + Word(0, 1 << 30)};
    }
    return p;
  }

  Matrices ReadMatrices(const int64_t (&sizes)[5], int split, int row, int column,
                        bool is_written) {
    const int64_t shape[] = {sizes[0], sizes[1], sizes[row], sizes[column]};
    const int axis = split < 2 ? split : row == split ? 2 : -1;
    const auto [data, type, strides] = ReadAccess(4, shape, axis, is_written);
    Require(type == Type::kF32 && data, "a strided product takes only f32");
    return {static_cast<float*>(data), {strides[0], strides[1]}, strides[2], strides[3]};
  }

  StridedProduct Product() {
    enum { kRows = 2, kDepth, kColumns };
    int64_t sizes[5], work = 1;
    for (int64_t& size : sizes) work = Advanced(0, work, size = Word(1, INT32_MAX));
    Require(work < kMaxCount, "a strided product is too large");
    const int split = ReadSplitAxis(sizes, kDepth);
    StridedProduct p;
    p.x = ReadMatrices(sizes, split, kRows, kDepth, false);
    p.w = ReadMatrices(sizes, split, kDepth, kColumns, false);
    p.out = ReadMatrices(sizes, split, kRows, kColumns, true);
    if (Word(0, 1)) p.addend = ReadMatrices(sizes, split, kRows, kColumns, false);
    if (split >= 0) sizes[split] = share_->end - share_->begin;
    p.groups[0] = sizes[0], p.groups[1] = sizes[1];
    p.rows = sizes[kRows], p.depth = sizes[kDepth], p.columns = sizes[kColumns];
    Require(p.out.column_stride == 1 && (!p.addend.data || p.addend.column_stride == 1),
            "a strided product's result and addend must have rows");
    return p;
  }

  RowProgram Rows() {
    RowProgram p;
    p.rank = Word(2, kMaxRowRank);
    std::copy_n(Words(p.rank), p.rank, step_->shape);
    p.shape = step_->shape;
    int64_t size = 1;
    for (int axis = 0; axis < p.rank; ++axis) size = Advanced(0, size, p.shape[axis]);
    Require(size > 0, "a row program must not be empty");
    Require(size < kMaxCount, "a row program is too large");
    const int split = ReadSplitAxis(p.shape, p.rank);

    const int64_t accesses = Word(0, end_ - next_);
    const int64_t loads = Word(0, accesses);  // The stores come after them.
    for (int64_t i = 0; i < accesses; ++i) {
      step_->accesses.push_back(ReadAccess(p.rank, p.shape, split, i >= loads));
    }
    p.accesses = step_->accesses.data();
    if (split >= 0) step_->shape[split] = share_->end - share_->begin;

    constexpr int kWords = sizeof(Instruction) / sizeof(int64_t);
    p.length = Word(0, end_ - next_);
    p.instructions = reinterpret_cast<const Instruction*>(Words(p.length * kWords));
    CheckInstructions(p, loads, accesses);
    return p;
  }

  const int64_t* Words(int64_t count) {
    Require(count <= end_ - next_, "the chain's program ends too soon");
    next_ += count;
    return next_ - count;
  }

  int64_t Word(int64_t low, int64_t high) {
    const int64_t word = *Words(1);
    Require(low <= word && word <= high, "a number in the chain's program is out of range");
    return word;
  }

  Place ReadAddress(bool is_written) {
    const Memory memory = memory_[Word(is_written ? operands_ : 0, memory_.size() - 1)];
    const Type type = static_cast<Type>(Word(0, static_cast<int>(Type::kU8)));
    const int shift = ShiftOf(type);
    const int64_t room = memory.bytes >> shift;
    const int64_t offset = Word(0, room);
    return {memory.data + (offset << shift), type, room - offset};
  }

  // An address, which each of some scalars moves on, as the starts of a `dynamic_slice` do.
  Place ReadPlace(bool is_written) {
    Place place = ReadAddress(is_written);
    int64_t furthest = 0;
    for (int64_t starts = Word(0, end_ - next_); starts > 0; --starts) {
      const Place scalar = ReadAddress(false);
      Require(scalar.type == Type::kI32 && scalar.room > 0, "a start must be an s32");
      const int64_t* const bounds = Words(2);
      furthest = Advanced(furthest, bounds[0], bounds[1]);
      Require(furthest <= place.room, kOutside);
      if (bounds[0] == 0) continue;
      place.starts.push_back({reinterpret_cast<const int32_t*>(scalar.data), bounds[0],
                              bounds[1] << ShiftOf(place.type)});
    }
    place.room -= furthest;
    return place;
  }

  Buffer ReadBuffer(bool is_written) {
    const Place place = ReadPlace(is_written);
    const int64_t rank = Word(0, end_ - next_);
    const int64_t* const shape = Words(rank);
    int64_t size = 1;
    for (int64_t axis = 0; axis < rank; ++axis) size = Advanced(0, size, shape[axis]);
    Require(size <= place.room, kOutside);
    XLA_FFI_Buffer& buffer = buffers_[buffers_used_++];
    buffer.dtype = static_cast<XLA_FFI_DataType>(XlaType(place.type));
    buffer.data = place.Now(), buffer.rank = rank, buffer.dims = const_cast<int64_t*>(shape);
    return Buffer(&buffer);
  }

  template <class T>
  T Argument() {
    if constexpr (std::is_same_v<T, Buffer> || std::is_same_v<T, Result>) {
      return ReadBuffer(std::is_same_v<T, Result>);
    } else if constexpr (std::is_integral_v<T>) {
      return Word(std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    } else if constexpr (std::is_floating_point_v<T>) {
      double value;
      std::memcpy(&value, Words(1), sizeof value);
      return value;
    } else if constexpr (std::is_same_v<T, xla::ffi::Span<const int64_t>>) {
      const int64_t count = Word(0, end_ - next_);
      return {Words(count), static_cast<size_t>(count)};
    } else {  // A check copies such a table.
      const int64_t count = Word(0, std::size(table_));
      for (int64_t i = 0; i < count; ++i) table_[i] = Argument<int8_t>();
      return {table_, static_cast<size_t>(count)};
    }
  }

  Access ReadAccess(int rank, const int64_t* shape, int split, bool is_written) {
    Place place = ReadPlace(is_written);
    Require(place.type != Type::kF64, "a row program takes no f64");
    const int64_t* strides = Words(rank);
    int64_t reach = 0;
    for (int axis = 0; axis < rank; ++axis) {
      reach = Advanced(reach, shape[axis] - 1, strides[axis]);
    }
    Require(reach < place.room, kOutside);
    if (split >= 0) place.data += share_->begin * strides[split] << ShiftOf(place.type);
    const Access access = {place.data, place.type, strides};
    step_->places.push_back(std::move(place));
    return access;
  }

  static void CheckInstructions(RowProgram& p, int64_t loads, int64_t accesses) {
    std::bitset<kMaxRegisters> written;
    const auto within = [](int64_t i, int64_t begin, int64_t end) { return begin <= i && i < end; };
    for (int64_t i = 0; i < p.length; ++i) {
      const auto& [operation, to, from] = p.instructions[i];
      const bool is_store = operation == Operation::kStore;
      bool fits = Operation::kConstant <= operation && operation <= Operation::kMultiplyAdd &&
                  (is_store ? within(to, loads, accesses) : within(to, 0, kMaxRegisters)) &&
                  (operation != Operation::kLoad || within(from[0], 0, loads));
      for (int j = 0; fits && j < Arity(operation); ++j) {
        fits = within(from[j], 0, kMaxRegisters) && written[from[j]] && (is_store || from[j] != to);
      }
      Require(fits, "a row program has a bad instruction");
      if (is_store) continue;
      written[to] = true;
      p.registers = std::max<int>(p.registers, to + 1);
      p.reduces |= operation == Operation::kSum || operation == Operation::kLargest;
    }
    Require(!p.reduces || p.shape[p.rank - 1] <= kMaxReducedWidth, "a reduced row is too long");
  }

  std::string_view names_;
  const int64_t *next_, *const end_;
  std::vector<Memory> memory_;
  const int64_t operands_;
  std::vector<std::vector<char>> copies_;
  std::vector<Loop> loops_;
  std::vector<std::unique_ptr<Step>> steps_;
  size_t position_ = 0, known_ = 0;  // among those
  Step* step_ = nullptr;             // the one that is being read
  std::optional<Share> share_;
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> own_;
  XLA_FFI_Buffer buffers_[kMaxArguments] = {};
  int buffers_used_ = 0;
  int8_t table_[sizeof(QuantizedProduct::table)] = {};
};

}  // namespace

Chain CheckChain(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                 std::string_view steps, xla::ffi::Span<const int64_t> program) {
  Require(results.size() > 0, "a chain needs its arena as the last result");
  std::vector<Memory> memory;
  memory.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) memory.push_back(MemoryOf(*operands.get<Buffer>(i)));
  for (size_t i = 0; i < results.size(); ++i) memory.push_back(MemoryOf(**results.get<Buffer>(i)));
  const Memory arena = memory.back();
  const auto reader = std::make_shared<Reader>(Reader::Text{steps, program.begin(), program.end()},
                                               std::move(memory), operands.size());
  reader->CopyOverwritten();
  Chain chain = Reader::Of(reader);
  chain.arena = arena.data, chain.arena_bytes = arena.bytes, chain.is_brief = reader->IsBrief();
  return chain;
}

}  // namespace bfc::ffi
