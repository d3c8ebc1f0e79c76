// Products whose index picks some matrices many times, as the tokens of a mixture pick experts.

#pragma once

#include <functional>

#include "cpu/threads.h"
#include "problems.h"

namespace bfc::cpu {

// Joins the rows of all groups that pick one matrix, and calls `run` on each such product of one
// group. Returns false, and does nothing, if too few groups share a matrix for that to pay. The
// answer depends on the shapes and the index alone. `p` must have an index and not be empty.
bool RunByMatrix(const Product& p, double weight_bytes, Pool& pool,
                 const std::function<void(const Product&, Pool&)>& run);

}  // namespace bfc::cpu
