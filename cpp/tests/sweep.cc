#include "tests/sweep.h"

#include <cstdio>
#include <cstring>
#include <sstream>

#include "tests/checker.h"

namespace bfc::tests {
namespace {

// In the order of `Problem`.
constexpr const char* kKinds[] = {"dense",
                                  "int8",
                                  "zero-point",
                                  "quantized",
                                  "quantized-v2",
                                  "channelwise",
                                  "sum",
                                  "interleaved",
                                  "scaled",
                                  "update",
                                  "rows",
                                  "convolution",
                                  "quantized-convolution",
                                  "weight-gradient",
                                  "max-pool",
                                  "max-pool-gradient",
                                  "attention",
                                  "attention-gradient",
                                  "strided"};
constexpr int kMaxPrinted = 20;
// Larger cases run in every variant. The many smaller ones take the variants in turn.
constexpr double kLargeWork = 1e6;

const char* Name(Input input) { return input.data ? tests::Name(input.type) : "none"; }

struct Describer {
  std::ostringstream& text;

  void operator()(const Product& p) const {
    text << " groups=" << p.groups << " rows=" << p.rows << " depth=" << p.depth
         << " columns=" << p.columns << " x_groups=" << p.x_groups << " stack=" << p.stack
         << " index=" << !!p.index << " transpose_w=" << p.transpose_w << " x=" << Name(p.x)
         << " w=" << Name(p.w) << " bias=" << Name(p.bias) << " out=" << tests::Name(p.out.type)
         << " activation=" << static_cast<int>(p.activation);
  }
  void operator()(const InterleavedProduct& p) const {
    (*this)(static_cast<const Product&>(p));
    text << " heads=" << p.heads;
  }
  void operator()(const ScaledProduct& p) const {
    (*this)(static_cast<const Product&>(p));
    text << " bits=" << p.bits << " unsigned=" << p.unsigned_codes << " scale=" << Name(p.scale)
         << " scale_columns=" << p.scale_columns << " zero_point=" << Name(p.zero_point);
  }
  void operator()(const Windows& p) const {
    text << " groups=" << p.groups << " channels=" << p.channels << " columns=" << p.columns;
    for (const auto& [inputs, outputs, taps, stride, dilation, input_dilation, padding] : p.axes) {
      text << " [" << inputs << " to " << outputs << " taps=" << taps << " stride=" << stride
           << " dilations=" << dilation << "," << input_dilation << " padding=" << padding << "]";
    }
  }
  void operator()(const StridedProduct& p) const {
    text << " groups=" << p.groups[0] << "x" << p.groups[1] << " rows=" << p.rows
         << " depth=" << p.depth << " columns=" << p.columns << " addend="
         << (p.addend.data == p.out.data ? "out"
             : p.addend.data             ? "apart"
                                         : "none")
         << "; the strides of x, w, addend and out:";
    for (const Matrices& m : {p.x, p.w, p.addend, p.out}) {
      text << " [" << m.group_strides[0] << " " << m.group_strides[1] << " " << m.row_stride << " "
           << m.column_stride << "]";
    }
  }
  void operator()(const RowUpdate& p) const {
    text << " rows=" << p.rows << " row_bytes=" << p.row_bytes << " count=" << p.count;
  }
  void operator()(const Attention& p) const {
    text << " groups=" << p.groups << " rows=" << p.rows << " keys=" << p.keys
         << " width=" << p.width << " value_width=" << p.value_width << " steps=";
    for (int i = 0; i < p.step_count; ++i) {
      text << (i ? "," : "") << static_cast<int>(p.steps[i].operation) << ":" << p.steps[i].value;
    }
  }
  void operator()(const RowProgram& p) const {
    text << " shape=";
    for (int axis = 0; axis < p.rank; ++axis) text << (axis ? "x" : "") << p.shape[axis];
    text << " operations=";
    for (int64_t i = 0; i < p.length; ++i) {
      text << (i ? "," : "") << static_cast<int>(p.instructions[i].operation);
    }
  }
  void operator()(const Int8Product& p) const {
    (*this)(static_cast<const Product&>(p));
    text << " rounding=" << static_cast<int>(p.rounding);
  }
  void operator()(const ZeroPointProduct& p) const {
    (*this)(static_cast<const Int8Product&>(p));
    text << " x_zero_point=" << !!p.x_zero_point << " w_zero_point=" << !!p.w_zero_point
         << " out_zero_point=" << !!p.out_zero_point;
  }
  void operator()(const QuantizedProduct& p) const {
    (*this)(static_cast<const Product&>(p));
    text << " packing=" << p.packing << " scale=" << static_cast<int>(p.scale.values.type)
         << " offset=" << !!p.offset.values.data << " group_size=" << p.group_size
         << " zero_point=" << !!p.zero_point << " quantize_x=" << p.quantize_x;
  }
  void operator()(const ChannelView& v) const {
    text << " view=[" << v.groups << ", " << v.outer << ", " << v.channels << ", " << v.inner
         << "]";
  }
  void operator()(const Channelwise& p) const {
    (*this)(static_cast<const ChannelView&>(p));
    text << " x=" << Name(p.x) << " y=" << Name(p.y) << " out=" << tests::Name(p.out.type)
         << " in_place=" << (p.out.data == p.x.data)
         << " activation=" << static_cast<int>(p.activation);
  }
  void operator()(const ChannelSum& p) const {
    (*this)(static_cast<const ChannelView&>(p));
    text << " g=" << Name(p.g) << " x=" << Name(p.x) << " dx=" << !!p.dx;
  }
};

std::string Describe(int number, const Problem& problem) {
  std::ostringstream text;
  text << "case " << number << ": " << kKinds[problem.index()];
  std::visit(Describer{text}, problem);
  return text.str();
}

// An element that a kernel forgets must not keep the right value from the run before.
void Reset(std::initializer_list<Result*> results) {
  for (Result* result : results) {
    const Array& array = result->array;
    if (result->initial) {
      std::memcpy(array.data(), result->initial->data(), array.bytes());
    } else {
      std::memset(array.data(), 0xff, array.bytes());
    }
  }
}

std::string Contents(std::initializer_list<Result*> results) {
  std::string bytes;
  for (const Result* result : results) bytes.append(result->array.data(), result->array.bytes());
  return bytes;
}

}  // namespace

bool Checker::Begin(double work) {
  random = Random(++case_);
  work_ = work;
  return work <= options_.max_work;
}

bool Checker::BeginOneOfMany(double work, bool always) {
  return Begin(work) && ((random.Bits() + options_.seed) % options_.one_in == 0 || always);
}

std::string Checker::Try(size_t backend, const Problem& problem,
                         std::initializer_list<Result*> results) {
  const auto& [name, run, variants] = backends_[backend];
  Reset(results);
  if (!run(problem, 0)) return "";
  ++counts_[backend][problem.index()];
  for (const Result* result : results) {
    if (const int64_t i = result->FirstWrong(); i >= 0) {
      std::ostringstream text;
      text.precision(17);
      text << "element " << i << " of " << result->array.size() << " is " << result->array[i]
           << ", not from " << result->ranges[i].low << " to " << result->ranges[i].high;
      return text.str();
    }
  }
  const std::string first = Contents(results);
  for (int variant = 1; variant < variants; ++variant) {
    if (work_ < kLargeWork && variant != 1 + case_ % (variants - 1)) continue;
    Reset(results);
    run(problem, variant);
    if (Contents(results) != first) return "other bits in variant " + std::to_string(variant);
  }
  ++passed_;
  return "";
}

void Checker::Check(const Problem& problem, std::initializer_list<Result*> results) {
  if (options_.verbose) std::fprintf(stderr, "%s\n", Describe(case_, problem).c_str());
  for (size_t i = 0; i < backends_.size(); ++i) {
    const std::string wrong = Try(i, problem, results);
    if (wrong.empty() || ++failed_ > kMaxPrinted) continue;
    std::fprintf(stderr, "FAILED on %s, %s\n  %s\n", backends_[i].name.c_str(),
                 Describe(case_, problem).c_str(), wrong.c_str());
  }
}

bool Checker::Report() const {
  bool all_ran = !backends_.empty();
  for (size_t i = 0; i < backends_.size(); ++i) {
    std::printf("%-10s ran", backends_[i].name.c_str());
    int total = 0;
    for (size_t kind = 0; kind < counts_[i].size(); ++kind) {
      std::printf("%s %d %s", kind ? "," : "", counts_[i][kind], kKinds[kind]);
      total += counts_[i][kind];
    }
    std::printf("\n");
    all_ran &= total > 0;
  }
  std::printf("%d passed, %d failed\n", passed_, failed_);
  return all_ran && failed_ == 0;
}

bool Sweep(const std::vector<Backend>& backends, const Options& options) {
  Checker checker(backends, options);
  if (options.one_in > 1) {
    std::printf("One case in %d, with --seed %u\n", options.one_in, options.seed);
  }
  for (auto part :
       {SweepValues, SweepDense, SweepInt8, SweepQuantized, SweepChannelwise, SweepCache,
        SweepScaled, SweepRows, SweepConvolutions, SweepAttention, SweepStrided}) {
    part(checker);
  }
  return checker.Report();
}

}  // namespace bfc::tests
