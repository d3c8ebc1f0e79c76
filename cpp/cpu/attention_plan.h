// Decides how attention is cut into tasks. run_attention.cc carries the plan out. All that decides
// the order of the additions depends on the problem alone, and not on the number of threads.

#pragma once

#include <cstdint>

#include "cpu/attention_table.h"

namespace bfc::cpu {

// A key that a mask replaces has a known score, so it is skipped on exact grounds. A mask that is
// added leaves the key's own score in the sum. Such a key is skipped if the mask adds kHidingBias
// or less, and the scores that the row does see are small beside what it adds.
Hiding HidingOf(const Attention& p);

// A task is one piece of the visible keys of one block of rows.
struct AttentionPlan {
  int64_t block_rows, blocks;
  int64_t blocks_in_group;     // 1 if a block has several groups
  int64_t blocks_with_a_mask;  // so many in a row see the same keys
  int64_t most_pieces, fewest_keys;
};

AttentionPlan PlanFor(const Attention& p, const Hiding& hiding, int available);

// With all keys. Of a group's blocks the last come first, because a causal mask leaves them most.
AttentionBlock BlockOf(const Attention& p, const AttentionPlan& plan, int64_t number);

// The length of the pieces that a block's visible keys are cut into.
int64_t PieceKeys(const AttentionPlan& plan, Keys visible);

// How many threads it is worth, of `available`, if a row sees this many keys.
int ThreadsFor(const Attention& p, double keys, int available);

// A group's rows and its keys are each cut into `parts`. In round r, part i of the rows meets part
// i + r of the keys, wrapping around. So no two tasks of a round add to the same gradient, and
// none needs a copy of one.
struct AttentionGradientPlan {
  int64_t parts, part_rows, part_keys;
  int64_t block_rows;  // A task takes so many of its rows at a time.
};

AttentionGradientPlan PlanFor(const AttentionGradient& p);

}  // namespace bfc::cpu
