// Writes a chain's program as `_fusion/encoding.py` does, and calls the chain as XLA does.

#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "chain.h"
#include "tests/arrays.h"

namespace bfc::tests {

// Part of a program. Lists of numbers, enumerators and other parts are flattened.
struct Words {
  template <class Number>
  Words(Number word) : all{static_cast<int64_t>(word)} {}
  Words(std::initializer_list<Words> parts) {
    for (const Words& part : parts) all.insert(all.end(), part.all.begin(), part.all.end());
  }

  std::vector<int64_t> all;
};

// The number of one of the call's buffers, and the type that a step takes it for.
struct View {
  int64_t buffer;
  Type type = Type::kF32;
};

inline Words Address(View view, int64_t offset = 0) { return {view.buffer, view.type, offset}; }
// An address that no scalar moves.
inline Words At(View view, int64_t offset = 0) { return {Address(view, offset), 0}; }
// One that moves by `stride` for each unit of the scalar at `start`, clamped to [0, last].
inline Words Moving(View view, const Words& start, int64_t last, int64_t stride) {
  return {Address(view), 1, start, last, stride};
}
// An operand or result of one of the other targets.
inline Words Shaped(const Words& place, const Words& shape) {
  return {place, shape.all.size(), shape};
}
inline Words Absent() { return Shaped(At({0}), 0); }

inline Words Do(Operation operation, int64_t to, int64_t a, int64_t b = 0, int64_t c = 0) {
  return {operation, to, a, b, c};
}

// An access is a place and its strides. They are numbered from the first load to the last store.
// Within a split, a program also says which of its axes runs along the split's rows.
inline Words Rows(const Words& shape, std::initializer_list<Words> loads,
                  std::initializer_list<Words> stores, std::initializer_list<Words> instructions,
                  const Words& split_axis = {}) {
  return {shape.all.size(), shape, split_axis, loads.size() + stores.size(),
          loads.size(),     loads, stores,     instructions.size(),
          instructions};
}

inline Words Copy(const Words& shape, const Words& load, const Words& store,
                  const Words& split_axis = {}) {
  return Rows(shape, {load}, {store}, {Do(Operation::kLoad, 0, 0), Do(Operation::kStore, 1, 0)},
              split_axis);
}

// A split's steps follow its name, and its program follows this. It has one more buffer than the
// call, of `own_bytes`.
inline Words Split(int64_t rows, int64_t shares, int64_t own_bytes, const std::string& steps,
                   const Words& program) {
  return {rows, shares, INT32_MAX, own_bytes, steps.size(), program.all.size(), program};
}

struct ChainCall {
  std::vector<const Array*> operands, results;  // The last result is the arena.
  std::string steps;
  Words program;
  bool first_has_four_bits = false;  // XLA gives the first operand a type that it packs.
};

// Hands `use` the chain that the parser makes of the call. Throws what either of them throws.
void WithChain(const ChainCall& call, const std::function<void(const Chain&)>& use);

}  // namespace bfc::tests
