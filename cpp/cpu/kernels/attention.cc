// Attention's entries in the table of kernels, and how its kernels read lines and store results.

#include "cpu/kernels/attention_block.h"
#include "cpu/kernels/entries.h"

namespace bfc::cpu::BFC_ISA {
namespace attention {

int64_t OffsetOf(const Attention& p, const Spread& array, int64_t row) {
  int64_t offset = array.offset;
  for (int axis = p.axes - 1; axis >= 0; row /= p.shape[axis--]) {
    offset += row % p.shape[axis] * array.strides[axis];
  }
  return offset;
}

void WidenLines(const Spread& from, const Lines& given, float scale, float* to, int64_t stride) {
  WithElements<float>({from.data, from.type}, [=, lines = given](auto* data) {
    const int64_t width = lines.width, whole = width / kFloats * kFloats;
    for (int64_t i = 0; i < lines.rows; ++i) {
      const auto* const run =
          data + lines.first + (lines.offsets ? lines.offsets[i] : i * lines.step);
      float* const line = to + i * stride;
      if (whole == 0) {
        Store(line, Part{width & (kFloats - 1)}.Get<float>(run) * scale);
        continue;
      }
      if (whole < width) {
        // A last vector that overlaps the one before is much faster than a part of one.
        Store(line + whole, F32{});
        Store(line + width - kFloats, Load<float>(run + width - kFloats) * scale);
      }
      for (int64_t j = 0; j < whole; j += kFloats) Store(line + j, Load<float>(run + j) * scale);
    }
  });
}

void TransposeLines(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                    float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kFloats) {
    for (int64_t column = 0; column < columns; column += kFloats) {
      F32 square[kFloats];
      BFC_UNROLL for (int i = 0; i < kFloats; ++i) {
        square[i] = Load<float>(from + (row + i) * from_stride + column);
      }
      Transpose(square);
      BFC_UNROLL for (int i = 0; i < kFloats; ++i) {
        Store(to + (column + i) * to_stride + row, square[i]);
      }
    }
  }
}

void StoreLine(const float* from, int64_t count, float scale, bool adds, float* to) {
  int64_t i = 0;
  for (; i + kFloats <= count; i += kFloats) {
    const F32 term = Load<float>(from + i) * scale;
    Store(to + i, adds ? Load<float>(to + i) + term : term);
  }
  // The mask tells the compiler that this loop is too short to vectorize.
  for (int64_t left = (count - i) & (kFloats - 1); left > 0; --left, ++i) {
    to[i] = adds ? to[i] + from[i] * scale : from[i] * scale;
  }
}

Results::Results(const Rows& rows, Arena& arena)
    : p(rows.p), out(arena.Take<int64_t>(rows.padded)), totals(arena.Take<int64_t>(rows.padded)) {}

void Results::Start(const Rows& rows) {
  rows.Offsets(p.out, out);
  if (p.totals.data) rows.Offsets(p.totals, totals);
}

void Results::Store(int64_t row, const float* sums, float largest, float sum,
                    float* partial) const {
  if (partial) {
    float* const to = partial + row * (p.value_width + kPartialTotals);
    StoreLine(sums, p.value_width, 1, false, to);
    to[p.value_width + kPartialLargest] = largest, to[p.value_width + kPartialSum] = sum;
    return;
  }
  const float scale = sum == 0 && p.empty_rows_are_zero ? 0 : 1 / sum;
  StoreLine(sums, p.value_width, scale, false, static_cast<float*>(p.out.data) + out[row]);
  if (float* const to = static_cast<float*>(p.totals.data)) {
    to[totals[row]] = largest, to[totals[row] + 1] = sum;
  }
}

namespace {

int64_t ScratchBytes(const Attention& p, int64_t rows, bool is_gradient) {
  if (is_gradient) return GradientScratchBytes(p, rows);
  Arena arena(nullptr);
  (HasFewRows(p) ? AttendFewRows : AttendManyRows)(p, {}, nullptr, rows, nullptr, arena);
  return arena.bytes();
}

Keys VisibleKeys(const Attention& p, const Hiding& hiding, const AttentionBlock& block,
                 void* scratch) {
  if (!hiding.steps) return block.keys;
  Arena arena(scratch);
  Rows rows(p, block.rows, arena);
  rows.Start(block.row);
  // Many rows take whole tiles, so that no row's tiles depend on which others are in its block.
  return rows.Visible(hiding, block.keys, HasFewRows(p) ? kPadding : kTileKeys);
}

void Attend(const Attention& p, const Hiding& hiding, const AttentionBlock& block, float* partial,
            void* scratch) {
  Arena arena(scratch);
  (HasFewRows(p) ? AttendFewRows : AttendManyRows)(p, hiding, &block, block.rows, partial, arena);
}

bool Merge(const Attention& p, const Hiding& hiding, const AttentionBlock& block, float* partial,
           int64_t count, int64_t stride, void* scratch) {
  Arena arena(scratch);
  Rows rows(p, block.rows, arena);
  Results results(rows, arena);
  rows.Start(block.row), results.Start(rows);
  const int64_t width = p.value_width;
  for (int64_t row = 0; row < block.rows; ++row) {
    float* const first = partial + row * (width + kPartialTotals);
    const auto total = [&](int64_t piece, int which) {
      return first[piece * stride + width + which];
    };
    float largest = kNoScore, sum = 0;
    for (int64_t piece = 0; piece < count; ++piece) {
      if (total(piece, kPartialLargest) > largest) largest = total(piece, kPartialLargest);
    }
    if (!IsTrusted(hiding, largest)) return false;
    for (int64_t piece = 0; piece < count; ++piece) {
      const float weight = Weight(Splat(total(piece, kPartialLargest) - largest))[0];
      sum += weight * total(piece, kPartialSum);
      StoreLine(first + piece * stride, width, weight, piece > 0, first);
    }
    results.Store(row, first, largest, sum, nullptr);
  }
  return true;
}

}  // namespace
}  // namespace attention

const AttentionKernels kAttention = {attention::ScratchBytes, attention::VisibleKeys,
                                     attention::Attend, attention::Merge, attention::AddGradients};

}  // namespace bfc::cpu::BFC_ISA
