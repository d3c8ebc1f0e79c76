// Shows, from the plans alone, that attention and its gradient give many threads an even share.

#pragma once

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <vector>

#include "cpu/attention_plan.h"
#include "cpu/threads.h"

namespace bfc::cpu::attention_plans {

struct Model {
  int64_t kv_heads, sharing, width;
};
// GPT-2, SmolLM2 135M, Llama 3 8B, and Gemma 2B, which has one head of keys.
constexpr Model kModels[] = {{12, 1, 64}, {3, 3, 64}, {8, 4, 128}, {1, 8, 256}};

inline AttentionGradient ProblemOf(Model model, int64_t queries, int64_t keys,
                                   bool is_interleaved) {
  AttentionGradient p;
  p.group_axes = 1, p.axes = 2;
  p.groups = p.shape[0] = model.kv_heads, p.rows = p.shape[1] = queries * model.sharing;
  p.keys = keys, p.width = p.value_width = model.width, p.k.type = p.v.type = Type::kBF16;
  p.k.strides[0] = is_interleaved ? model.width : keys * model.width;
  p.k.key_stride = is_interleaved ? model.kv_heads * model.width : model.width;
  return p;
}

// The scores that a causal mask leaves of these rows of a group, and these keys.
inline double CausalScores(const Attention& p, int64_t row, int64_t rows, int64_t key,
                           int64_t keys) {
  double scores = 0;
  for (int64_t i = row; i < std::min(row + rows, p.rows); ++i) {
    scores += std::clamp<int64_t>(i * p.keys / p.rows + 1 - key, 0, keys);
  }
  return scores;
}

// The work of the busiest thread, if all are equally fast and claim as ParallelFor does.
inline double Busiest(const std::vector<double>& tasks, int threads) {
  std::vector<double> shares(threads);
  for (size_t task = 0; task < tasks.size();) {
    double& first_idle = *std::min_element(shares.begin(), shares.end());
    for (int64_t n = TasksToClaim(tasks.size() - task, threads, false); n > 0; --n) {
      first_idle += tasks[task++];
    }
  }
  return *std::max_element(shares.begin(), shares.end());
}

// Each round of tasks ends before the next begins.
inline bool IsEven(const char* name, const Attention& p,
                   const std::vector<std::vector<double>>& rounds, int threads,
                   double most_shares) {
  double total = 0, time = 0;
  for (const auto& tasks : rounds) {
    total = std::accumulate(tasks.begin(), tasks.end(), total), time += Busiest(tasks, threads);
  }
  const double shares = time * threads / total;
  const bool is_even = shares <= most_shares && ThreadsFor(p, p.keys, threads) == threads;
  if (!is_even) {
    std::printf("FAILED: %s, %ld groups of %ld rows: the busiest thread has %.2f shares\n", name,
                long(p.groups), long(p.rows), shares);
  }
  return is_even;
}

inline bool CheckPrompt(const Attention& p, int threads) {
  const AttentionPlan plan = PlanFor(p, {}, threads);
  std::vector<double> tasks;
  for (int64_t number = 0; number < plan.blocks; ++number) {
    const AttentionBlock block = BlockOf(p, plan, number);
    tasks.push_back(CausalScores(p, block.row % p.rows, block.rows, 0, p.keys));
  }
  return IsEven("a prompt", p, {tasks}, threads, 1.34);
}

inline bool CheckDecoding(const Attention& p, int threads) {
  const AttentionPlan plan = PlanFor(p, {}, threads);
  const int64_t piece = PieceKeys(plan, {0, p.keys});
  std::vector<double> tasks;
  for (int64_t number = 0; number < plan.blocks; ++number) {
    for (int64_t key = 0; key < p.keys; key += piece)
      tasks.push_back(std::min(piece, p.keys - key));
  }
  // Pieces decide the order of the additions, so one thread must have the same.
  const bool is_same = piece == PieceKeys(PlanFor(p, {}, 1), {0, p.keys});
  return IsEven("decoding", p, {tasks}, threads, 1.34) && is_same;
}

// A causal mask leaves some rounds little to do, so these shares are less even.
inline bool CheckGradient(const AttentionGradient& p, int threads) {
  const AttentionGradientPlan plan = PlanFor(p);
  std::vector<std::vector<double>> rounds(plan.parts);
  for (int64_t round = 0; round < plan.parts; ++round) {
    for (int64_t task = 0; task < p.groups * plan.parts; ++task) {
      const int64_t part = task % plan.parts, key = (part + round) % plan.parts * plan.part_keys;
      rounds[round].push_back(
          CausalScores(p, part * plan.part_rows, plan.part_rows, key, plan.part_keys));
    }
  }
  return IsEven("a gradient", p, rounds, threads, 2);
}

// Returns how many failed.
inline int Check(int threads) {
  int failures = 0;
  for (const Model model : kModels) {
    failures += !CheckPrompt(ProblemOf(model, 4096, 4096, true), threads);
    failures += !CheckGradient(ProblemOf(model, 16384, 16384, true), threads);
    for (const bool is_interleaved : {false, true}) {
      failures += !CheckDecoding(ProblemOf(model, 1, 16384, is_interleaved), threads);
    }
  }
  return failures;
}

}  // namespace bfc::cpu::attention_plans
