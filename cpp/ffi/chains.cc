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

constexpr const char* kOutside = "a step of the chain reaches outside its buffer";

// a + b * c, for numbers that are not negative.
int64_t Advanced(int64_t a, int64_t b, int64_t c) {
  int64_t product, sum;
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

// Where an array starts, and how many elements its buffer has from there on.
struct Place {
  char* data;
  Type type;
  int64_t room;
};

int Arity(Operation operation) {
  return (operation >= Operation::kStore) + (operation >= Operation::kAdd) +
         (operation >= Operation::kSelect);
}

class Reader {
 public:
  Reader(std::string_view names, xla::ffi::Span<const int64_t> program, std::vector<Memory> memory,
         int64_t operands)
      : names_(names),
        next_(program.begin()),
        end_(program.end()),
        memory_(std::move(memory)),
        operands_(operands) {
    CopyOverwritten();
  }

  void Step(std::vector<ChainProblem>& problems) {
    Require(!names_.empty() || next_ == end_, "the chain's program is longer than its steps");
    for (bool goes_on = !names_.empty(); goes_on;) {
      const size_t length = std::min(names_.find_first_of(" +"), names_.size());
      const std::string_view name = names_.substr(0, length);
      goes_on = names_.substr(length, 1) == "+";
      Require(name != "rows" || (problems.empty() && !goes_on), "a row program must run alone");
      problems.push_back(Problem(name));
      names_.remove_prefix(std::min(length + 1, names_.size()));
    }
  }

 private:
  static constexpr int kMaxArguments = 32;

  // XLA may pass an array that is updated in place as a second operand too, since it takes a call
  // to read all operands before it writes. Later steps must see the old values there.
  void CopyOverwritten() {
    std::unordered_map<char*, int> readers;  // of each result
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

  ChainProblem Problem(std::string_view name) {
    if (name == "rows") return Rows();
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
    // Braces evaluate their elements in order.
    return std::apply(check, std::tuple<Arguments...>{Argument<Arguments>()...});
  }

  ReadAhead Ahead() {
    ReadAhead p;
    for (int64_t i = 0, count = Word(0, p.kMost); i < count; ++i) {
      const uintptr_t begin = reinterpret_cast<uintptr_t>(ReadPlace(false).data);
      p.ranges[i] = {begin, begin + Word(0, 1 << 30)};
    }
    return p;
  }

  RowProgram Rows() {
    RowProgram p;
    p.rank = Word(2, kMaxRowRank);
    p.shape = Words(p.rank);
    int64_t size = 1;
    for (int axis = 0; axis < p.rank; ++axis) size = Advanced(0, size, p.shape[axis]);
    Require(size > 0, "a row program must not be empty");

    const int64_t accesses = Word(0, end_ - next_);
    const int64_t loads = Word(0, accesses);  // The stores come after them.
    accesses_.clear();
    for (int64_t i = 0; i < accesses; ++i) accesses_.push_back(ReadAccess(p, i >= loads));
    p.accesses = accesses_.data();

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
    const int64_t width = xla::ffi::ByteWidth(XlaType(type)), room = memory.bytes / width;
    const int64_t offset = Word(0, room);
    return {memory.data + offset * width, type, room - offset};
  }

  // An address, which each of some scalars moves on, as the starts of a `dynamic_slice` do.
  Place ReadPlace(bool is_written) {
    Place place = ReadAddress(is_written);
    int64_t offset = 0;
    for (int64_t starts = Word(0, end_ - next_); starts > 0; --starts) {
      const Place scalar = ReadAddress(false);
      Require(scalar.type == Type::kI32 && scalar.room > 0, "a start must be an s32");
      const int64_t *bounds = Words(2), start = *reinterpret_cast<const int32_t*>(scalar.data);
      offset = Advanced(offset, std::min(std::max<int64_t>(start, 0), bounds[0]), bounds[1]);
    }
    Require(offset <= place.room, kOutside);
    place.data += offset * xla::ffi::ByteWidth(XlaType(place.type)), place.room -= offset;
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
    buffer.data = place.data, buffer.rank = rank, buffer.dims = const_cast<int64_t*>(shape);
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

  Access ReadAccess(const RowProgram& p, bool is_written) {
    const Place place = ReadPlace(is_written);
    Require(place.type != Type::kF64, "a row program takes no f64");
    const int64_t* strides = Words(p.rank);
    int64_t reach = 0;
    for (int axis = 0; axis < p.rank; ++axis) {
      reach = Advanced(reach, p.shape[axis] - 1, strides[axis]);
    }
    Require(reach < place.room, kOutside);
    return {place.data, place.type, strides};
  }

  static void CheckInstructions(RowProgram& p, int64_t loads, int64_t accesses) {
    std::bitset<kMaxRegisters> written;
    const auto within = [](int64_t i, int64_t begin, int64_t end) { return begin <= i && i < end; };
    for (int64_t i = 0; i < p.length; ++i) {
      const auto& [operation, to, from] = p.instructions[i];
      const bool is_store = operation == Operation::kStore;
      bool fits = Operation::kConstant <= operation && operation <= Operation::kSelect &&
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
  std::vector<Access> accesses_;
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
  const auto reader = std::make_shared<Reader>(steps, program, std::move(memory), operands.size());
  return {[reader](std::vector<ChainProblem>& step) { reader->Step(step); }, arena.data,
          arena.bytes};
}

}  // namespace bfc::ffi
