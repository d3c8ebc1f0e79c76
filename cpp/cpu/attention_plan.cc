#include "cpu/attention_plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/arithmetic.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace bfc::cpu {
namespace {

// A score so far below the largest has a weight of exactly zero.
constexpr float kOutOfReach = 128;
// A replacement above this would so often be within reach that skipping would not pay.
constexpr float kHidingValue = -1000;
// Visible scores must be this many times smaller than an added mask.
constexpr float kSmallBesideMask = 16;

// Keys and parts are cut until there are about this many tasks: a few for each of 64 threads.
constexpr int64_t kEnoughTasks = 256;
// A piece reads at least this much, so that its partial results cost little beside that.
constexpr int64_t kPieceBytes = 64 << 10;
constexpr int64_t kPieceKeysPerRow = 16;
// Where a cache has its heads side by side, a block takes as many as make a run of this length.
constexpr int64_t kRunBytes = 2 << 10;
// A block's queries have up to this many elements, so that all that it keeps stays in L2.
constexpr int64_t kBlockElements = 16 << 10;
constexpr int64_t kMostBlockRows = 256;
// With fewer rows or keys in a part, packing them would take a tenth of a gradient's time.
// That is still better than idle threads, so very few groups have parts of half that.
constexpr int64_t kFewestInPart = 256, kFewGroups = 4;

int64_t MostBlockRows(const Attention& p) {
  const int64_t rows = kBlockElements / Max(p.width, p.value_width) / kTileRows * kTileRows;
  return Clamp(rows, kTileRows, kMostBlockRows);
}

int64_t KeyBytes(const Attention& p) {
  return p.width * ElementBytes(p.k.type) + p.value_width * ElementBytes(p.v.type);
}

// Whether anything that masks read differs along an axis of the groups.
bool MasksVary(const Attention& p, const Hiding& hiding, int axis) {
  const auto varies = [&](int side) { return side >= 0 && p.sides[side].strides[axis] != 0; };
  for (int i = 0; i < p.step_count; ++i) {
    const ScoreStep& step = p.steps[i];
    if ((hiding.steps >> i & 1 || step.origin >= 0) && varies(step.array)) return true;
    for (int t = step.first_test; t < step.end_test; ++t) {
      const Test& test = p.tests[t];
      if (varies(test.array) || varies(test.low) || varies(test.high)) return true;
    }
  }
  return false;
}

int64_t GroupsInBlock(const Attention& p, const Hiding& hiding) {
  const int last = p.group_axes - 1;
  if (last < 0 || p.rows > kFewAttentionRows || p.feeds_gradient || MasksVary(p, hiding, last) ||
      p.k.strides[last] >= p.k.key_stride) {
    return 1;
  }
  const int64_t wanted = CeilDiv(kRunBytes, p.width * ElementBytes(p.k.type));
  int64_t count = Min(Min(wanted, p.shape[last]), kTileRows / p.rows);
  while (p.shape[last] % count) --count;
  return count;
}

}  // namespace

Hiding HidingOf(const Attention& p) {
  Hiding hiding = {0, -INFINITY, INFINITY};
  for (int i = 0; i < p.score_steps; ++i) {
    const ScoreOperation operation = p.steps[i].operation;
    // What a hidden key's score comes to at most, if `is_exact`, and otherwise roughly.
    float hidden = operation == ScoreOperation::kAdd ? kHidingBias : p.steps[i].value;
    bool is_exact = operation == ScoreOperation::kReplaceHidden;
    bool hides =
        is_exact || operation == ScoreOperation::kAdd || operation == ScoreOperation::kAddToHidden;
    for (int later = i + 1; later < p.score_steps; ++later) {
      const float value = p.steps[later].value;
      switch (p.steps[later].operation) {
        case ScoreOperation::kScale:
          hidden *= value, hides &= value > 0;
          break;
        case ScoreOperation::kTanh:
        case ScoreOperation::kMultiply:
          hides = false;
          break;
        case ScoreOperation::kAdd:
        case ScoreOperation::kAddDistance:
        case ScoreOperation::kAddAbsDistance:
          is_exact = false;
          break;
        case ScoreOperation::kReplaceHidden:
          hidden = std::max(hidden, value), hides &= value == value;
          break;
        case ScoreOperation::kAddToHidden:
          hidden += std::max(value, 0.f), hides &= value == value;
          break;
      }
    }
    if (!hides || !(hidden <= (is_exact ? kHidingValue : kHidingBias))) continue;
    hiding.steps |= 1 << i;
    if (is_exact) {
      // The factor is for scores so large that adding kOutOfReach would not change them.
      hiding.floor = std::max(hiding.floor, hidden * (1 - 0x1p-20f) + kOutOfReach);
    } else {
      hiding.floor = std::max(hiding.floor, hidden / kSmallBesideMask);
      hiding.roof = std::min(hiding.roof, -hidden / kSmallBesideMask);
    }
  }
  return hiding;
}

AttentionPlan PlanFor(const Attention& p, const Hiding& hiding, int available) {
  AttentionPlan plan;
  if (p.rows > kTileRows) {
    // Each tile of rows is computed by itself, so the size of a block changes no bits.
    const int64_t tiles = CeilDiv(p.rows, kTileRows);
    const int64_t wanted = Max(CeilDiv(p.rows, MostBlockRows(p)), CeilDiv(8 * available, p.groups));
    plan.block_rows = CeilDiv(tiles, Min(wanted, tiles)) * kTileRows;
    plan.blocks_in_group = CeilDiv(p.rows, plan.block_rows);
    plan.blocks = p.groups * plan.blocks_in_group;
    plan.blocks_with_a_mask = plan.most_pieces = 1, plan.fewest_keys = p.keys;
    return plan;
  }
  const int64_t groups = GroupsInBlock(p, hiding);
  plan.block_rows = groups * p.rows, plan.blocks = p.groups / groups, plan.blocks_in_group = 1;
  int64_t alike = 1;
  for (int axis = p.group_axes - 1; axis >= 0 && !MasksVary(p, hiding, axis); --axis) {
    alike *= p.shape[axis];
  }
  plan.blocks_with_a_mask = alike / groups;
  plan.most_pieces = CeilDiv(kEnoughTasks, plan.blocks);
  plan.fewest_keys = Max(kPieceBytes / (groups * KeyBytes(p)), kPieceKeysPerRow * p.rows);
  return plan;
}

AttentionBlock BlockOf(const Attention& p, const AttentionPlan& plan, int64_t number) {
  const int64_t count = plan.blocks_in_group;
  if (count == 1) {
    const int64_t rows = p.rows > kTileRows ? p.rows : plan.block_rows;
    return {number * rows, rows, {0, p.keys}, number * rows, 0};
  }
  const int64_t first = (count - 1 - number % count) * plan.block_rows;
  const int64_t row = number / count * p.rows + first;
  return {row, Min(plan.block_rows, p.rows - first), {0, p.keys}, row, 0};
}

int64_t PieceKeys(const AttentionPlan& plan, Keys visible) {
  const int64_t keys = Max(visible.end - visible.begin, 1);
  return RoundUp(CeilDiv(keys, Clamp(keys / plan.fewest_keys, 1, plan.most_pieces)), kTileKeys);
}

int ThreadsFor(const Attention& p, double keys, int available) {
  const double read = keys * p.groups;
  return ThreadsFor(available, read * KeyBytes(p), read * p.rows * (p.width + p.value_width));
}

AttentionGradientPlan PlanFor(const AttentionGradient& p) {
  const int64_t shorter = Min(p.rows, p.keys);
  const bool is_small = p.groups * (shorter / kFewestInPart) < kFewGroups && p.groups < kFewGroups;
  const int64_t fewest = is_small ? kFewestInPart / 2 : kFewestInPart;
  const int64_t parts = Clamp(shorter / fewest, 1, CeilDiv(kEnoughTasks, p.groups));
  const int64_t rows = RoundUp(CeilDiv(p.rows, parts), kTileRows);
  const int64_t blocks = CeilDiv(rows, MostBlockRows(p));
  return {parts, rows, RoundUp(CeilDiv(p.keys, parts), kTileKeys),
          RoundUp(CeilDiv(rows, blocks), kTileRows)};
}

}  // namespace bfc::cpu
