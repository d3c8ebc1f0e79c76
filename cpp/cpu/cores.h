// How many cores a pool's threads may run on. A pool can have many more threads than that, and a
// call that used them all would wait for each to get its turn.

#pragma once

#include "cpu/threads.h"

namespace bfc::cpu {

// The count is that of the pool's own affinity, which need not be the caller's. A task on the pool
// reads it again every second, so the answer follows a change a little late.
int CoresOf(Pool& pool);

}  // namespace bfc::cpu
