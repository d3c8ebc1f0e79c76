// The parser and the runner of chains, on valid programs, malformed ones, and mutations of the
// valid ones. A mutation must be refused or stay within its buffers, which only the sanitizers can
// tell.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>

#include "cpu/run.h"
#include "cpu/targets.h"
#include "tests/chain_examples.h"
#include "tests/chain_faults.h"
#include "tests/thread_pool.h"

namespace bfc::tests {
namespace {

constexpr const char* kUsage = R"(usage: chain_test [options]
  --mutations N    make this many random mutations of each valid program
  --seed N         pick other ones
  --verbose        print each mutation before it runs
)";

int checks = 0, failures = 0;
bool verbose = false;

void Expect(bool condition, const std::string& what) {
  ++checks;
  if (!condition && ++failures <= 20) std::fprintf(stderr, "FAILED: %s\n", what.c_str());
}

std::string Describe(const ChainCall& call) {
  std::string text = '"' + call.steps + '"';
  for (int64_t word : call.program.all) text += ' ' + std::to_string(word);
  return text;
}

// Counts how often a chain asks for the number of threads, which it must do to use any.
struct WatchedPool final : cpu::Pool {
  int size() const override { return ++uses, threads.size(); }
  void Schedule(std::function<void()> task) override { threads.Schedule(std::move(task)); }

  mutable std::atomic<int> uses{0};
  ThreadPool threads{2};
};

// With strides of zero or a long loop, a valid program can take years within a few bytes.
struct TooLong {};
constexpr double kMostWork = 2e5, kWorkOfAStep = 2e3;

// The work of every other problem is bounded by its buffers.
template <class Problem>
double WorkOf(const Problem& p) {
  double work = 1;
  if constexpr (std::is_same_v<Problem, RowProgram>) {
    for (int axis = 0; axis < p.rank; ++axis) work *= p.shape[axis];
    work *= p.length;
  } else if constexpr (std::is_same_v<Problem, StridedProduct>) {
    for (int64_t size : {p.groups[0], p.groups[1], p.rows, p.depth, p.columns}) work *= size;
  } else if constexpr (std::is_base_of_v<Windows, Problem>) {
    for (const WindowAxis& axis : p.axes) work *= 1.0 * axis.outputs * axis.taps;
  } else if constexpr (std::is_base_of_v<Attention, Problem>) {
    work = 1.0 * p.groups * p.rows * p.keys * (p.width + p.value_width);
  }
  return work;
}

// The same chain, but it throws TooLong in place of a step that would take it past the budget.
Chain Bounded(const Chain& whole, double budget) {
  Chain chain = whole;
  const auto step = std::make_shared<std::vector<ChainProblem>>();
  chain.next = [whole, budget, step]() mutable -> const std::vector<ChainProblem>& {
    for (ChainProblem& problem : * step = whole.next()) {
      budget -= kWorkOfAStep + std::visit([](const auto& p) { return WorkOf(p); }, problem);
      if (budget < 0) throw TooLong();
      if (auto* const split = std::get_if<SplitRows>(&problem)) {
        split->share = [share = split->share, budget](int64_t begin, int64_t end) {
          return Bounded(share(begin, end), budget);
        };
      }
    }
    return *step;
  };
  return chain;
}

// Returns the error, or nothing if the chain ran to its end.
std::string Run(const ChainCall& call, const cpu::Kernels& kernels, cpu::Pool& pool,
                double budget = INFINITY) {
  try {
    WithChain(call, [&](const Chain& chain) { cpu::Run(Bounded(chain, budget), kernels, pool); });
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

// What an example's buffers held at first.
class Snapshot {
 public:
  explicit Snapshot(const ChainExample& example) : example_(example) {
    for (const auto& array : example.arrays) bytes_.emplace_back(array->data(), array->bytes());
  }

  // Returns whether any had changed that is only an operand.
  bool Restore() const {
    const auto& results = example_.call.results;
    bool has_changed = false;
    for (size_t i = 0; i < bytes_.size(); ++i) {
      const Array& array = *example_.arrays[i];
      if (std::find(results.begin(), results.end(), &array) == results.end()) {
        has_changed |= std::memcmp(array.data(), bytes_[i].data(), array.bytes()) != 0;
      }
      std::memcpy(array.data(), bytes_[i].data(), array.bytes());
    }
    return has_changed;
  }

 private:
  const ChainExample& example_;
  std::vector<std::string> bytes_;
};

void CheckResults(const ChainExample& example, const cpu::Kernels& kernels, cpu::Pool& pool) {
  const Snapshot snapshot(example);
  const std::string name = example.name + " on " + kernels.name;
  const std::string error = Run(example.call, kernels, pool);
  Expect(error.empty(), name + " was refused: " + error);
  const Array& out = *example.call.results[0];
  std::vector<double> values;
  for (int64_t i = 0; i < out.size(); ++i) values.push_back(out[i]);
  Expect(values == example.expected, name + " has a wrong result");
  Expect(!snapshot.Restore(), name + " wrote to an operand");
}

class Mutator {
 public:
  Mutator(std::vector<const cpu::Kernels*> sets, cpu::Pool& pool)
      : sets_(std::move(sets)), pool_(pool) {}

  // Each word in turn takes each telling value, and the program and the steps are cut anywhere.
  void TryEverySingleChange(const ChainExample& example) {
    const Snapshot snapshot(example);
    ChainCall call = example.call;
    for (int64_t& word : call.program.all) {
      const int64_t original = word;
      for (int64_t value : ValuesNear(original)) word = value, Try(call, snapshot);
      word = original;
    }
    while (!call.program.all.empty()) call.program.all.pop_back(), Try(call, snapshot, true);
    call.program = example.call.program;
    while (!call.steps.empty()) call.steps.pop_back(), Try(call, snapshot);
  }

  void TryRandomChanges(const ChainExample& example, int count, Random& random) {
    const Snapshot snapshot(example);
    for (int i = 0; i < count; ++i) {
      ChainCall call = example.call;
      // Never both: the parser would go through the rounds of a long, empty loop in one step.
      if (random.OneIn(8)) {
        ChangeSteps(call.steps, random);
      } else {
        for (int left = random.Between(1, 4); left > 0; --left)
          ChangeWords(call.program.all, random);
      }
      Try(call, snapshot);
    }
  }

  int ran = 0, refused = 0, too_long = 0;

 private:
  static std::vector<int64_t> ValuesNear(int64_t word) {
    const uint64_t bits = word;  // which may wrap around
    return {int64_t(bits + 1),
            int64_t(bits - 1),
            int64_t(2 * bits),
            int64_t(bits + (1ull << 32)),
            0,
            -1,
            64,
            INT32_MAX,
            int64_t{1} << 62,
            INT64_MAX,
            INT64_MIN};
  }

  static void ChangeWords(std::vector<int64_t>& words, Random& random) {
    const auto any = [&] { return words.begin() + random.Between(0, words.size() - 1); };
    const auto word = any();
    const int64_t old = *word, other = *any();
    const std::vector<int64_t> near = ValuesNear(old);
    const int64_t value =
        random.Pick({other, random.Between(0, 8), near[random.Bits() % near.size()]});
    switch (random.Between(0, 9)) {
      case 0:
        return void(words.erase(word));
      case 1:
        return void(words.insert(word, value));
      case 2:
      case 3:  // A size occurs in several shapes, and their checks pass only if all agree.
        return std::replace(words.begin(), words.end(), old, value);
      default:
        *word = value;
    }
  }

  static void ChangeSteps(std::string& steps, Random& random) {
    const size_t end = steps.find_first_of(" +", random.Between(0, steps.size() - 1));
    const size_t at = std::min(end, steps.size()), begin = steps.find_last_of(" +", at - 1) + 1;
    const std::string name =
        random.Pick({"rows", "product", "ahead", "loop", "end", "split", "dense", "int8", "scaled",
                     "interleaved", "quantized", "set_rows", ""});
    switch (random.Between(0, 2)) {
      case 0:
        return void(steps.replace(begin, at - begin, name));
      case 1:
        return void(steps.insert(at, random.Pick({" ", "+"}) + name));
      default:
        steps.replace(at, 1, steps[at] == '+' ? " " : "+");
    }
  }

  void Try(const ChainCall& call, const Snapshot& snapshot, bool must_be_refused = false) {
    // A refusal comes from the parser, so the instruction sets take turns at what runs.
    const cpu::Kernels& kernels = *sets_[ran % sets_.size()];
    if (verbose) std::fprintf(stderr, "%s %s\n", kernels.name, Describe(call).c_str());
    try {
      const bool is_refused = !Run(call, kernels, pool_, kMostWork).empty();
      ++(is_refused ? refused : ran);
      if (must_be_refused && !is_refused) Expect(false, "not refused: " + Describe(call));
    } catch (TooLong) {
      ++too_long;
    }
    if (snapshot.Restore()) Expect(false, "wrote to an operand: " + Describe(call));
  }

  const std::vector<const cpu::Kernels*> sets_;
  cpu::Pool& pool_;
};

bool CheckChains(int mutations, uint64_t seed) {
  WatchedPool pool;
  std::vector<const cpu::Kernels*> sets;
  for (const cpu::Target& target : cpu::Targets()) {
    if (target.kernels) sets.push_back(target.kernels);
  }
  const std::vector<ChainExample> examples = ChainExamples();
  for (const ChainExample& example : examples) {
    for (const cpu::Kernels* kernels : sets) CheckResults(example, *kernels, pool);
  }
  for (const bool is_brief : {true, false}) {
    pool.uses = 0;
    CheckResults(LargeChain(is_brief), *sets.back(), pool);
    Expect((pool.uses == 0) == is_brief, "a chain must take threads unless it is brief");
  }
  for (const auto& [message, call] : ChainFaults()) {
    const std::string error = Run(call, *sets[0], pool, kMostWork);
    Expect(error.find(message) != std::string::npos,
           Describe(call) + " gave \"" + error + "\", and not \"" + message + '"');
  }

  Mutator mutator(sets, pool);
  Random random(seed);
  for (const ChainExample& example : examples) {
    const int ran_before = mutator.ran;
    mutator.TryEverySingleChange(example);
    mutator.TryRandomChanges(example, mutations, random);
    Expect(mutator.ran > ran_before, "no mutation of " + example.name + " reached the kernels");
  }
  std::printf("%zu valid programs on %zu instruction sets, and %zu malformed ones.\n",
              examples.size(), sets.size(), ChainFaults().size());
  std::printf("Of the mutations, %d ran, %d were refused, and %d would have taken too long.\n",
              mutator.ran, mutator.refused, mutator.too_long);
  std::printf("%d passed, %d failed\n", checks - failures, failures);
  return failures == 0;
}

}  // namespace
}  // namespace bfc::tests

int main(int argc, char** argv) {
  using namespace bfc::tests;
  int mutations = 5000;
  uint64_t seed = 0;
  for (int i = 1; i < argc; ++i) {
    const std::string option = argv[i];
    if (option == "--verbose") {
      verbose = true;
    } else if (option == "--mutations" && i + 1 < argc) {
      mutations = std::atoi(argv[++i]);
    } else if (option == "--seed" && i + 1 < argc) {
      seed = std::strtoull(argv[++i], nullptr, 10);
    } else {
      std::fputs(kUsage, stderr);
      return 2;
    }
  }
  return CheckChains(mutations, seed) ? 0 : 1;
}
