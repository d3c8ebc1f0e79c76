// Malformed chains: one or more for each check of the parser, which must name the fault.

#pragma once

#include <string>
#include <vector>

#include "tests/chain_call.h"

namespace bfc::tests {

struct ChainFault {
  std::string message;  // part of the error's
  ChainCall call;
};

const std::vector<ChainFault>& ChainFaults();

}  // namespace bfc::tests
