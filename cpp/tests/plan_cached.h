// The part of plan_test for the steps of chains that work on cached arrays.

#pragma once

namespace bfc::cpu {

// Returns how many strided products and row programs would leave many of `threads` idle.
int CheckCachedPlans(int threads);

}  // namespace bfc::cpu
