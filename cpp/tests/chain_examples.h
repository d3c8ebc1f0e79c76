// Valid chains, which between them have every kind of step, and what each must compute.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/chain_call.h"

namespace bfc::tests {

struct ChainExample {
  std::string name;
  ChainCall call = {{}, {}, "", 0};
  // What the first result must hold. The operands are small integers, so every sum is exact.
  std::vector<double> expected;
  std::vector<std::unique_ptr<Array>> arrays;

  // Each appends a buffer to the call. Add all of the operands before the first result.
  View Operand(Type type, const std::vector<double>& values);
  View Result(Type type, int64_t size);
};

std::vector<ChainExample> ChainExamples();

// Its products and its row program are each large enough to share among threads.
ChainExample LargeChain(bool is_brief);

}  // namespace bfc::tests
