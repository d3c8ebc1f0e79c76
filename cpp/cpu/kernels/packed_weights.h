// Products of many rows with dense weights, which are packed into strips from either layout.

#pragma once

#include "cpu/kernels/outer_product.h"

namespace bfc::cpu::BFC_ISA {

// [K, N] weights. A strip that passes the last column reads on into the next row, where there is
// one: lanes never mix, and those sums are not stored.
template <class Kind, class Element>
struct RowMajorWeights {
  static constexpr int kColumns = kStripColumns<Kind>;

  Rows<const Element> w;
  const Element* end;  // of all the weights

  void Pack(Region region, Step<Kind>* packed) const {
    const int64_t steps = CeilDiv(region.depth, Kind::kDepth),
                  strips = CeilDiv(region.columns, kColumns);
    const Rows<const Element> from = w.From(region.k, region.column);
    const int64_t reach = (Kind::kDepth - 1) * from.stride + strips * kColumns;
    int64_t whole = region.depth / Kind::kDepth;
    while (whole > 0 && end - from[(whole - 1) * Kind::kDepth] < reach) --whole;
    // Each row's cache line is used up before the next row is read, because the rows may all fall
    // in one set of L1, and evict each other.
    constexpr int kTogether = Max(1, kCacheLine / (kColumns * sizeof(Element)));
    const auto copy = [&](int64_t first, auto count) __attribute__((always_inline)) {
      const Element* row = from.data + first * kColumns;
      Step<Kind>* to = packed + first * steps;
      _Pragma("GCC unroll 4") for (int64_t step = 0; step < whole;
                                   ++step, row += Kind::kDepth * from.stride) {
        BFC_UNROLL for (int s = 0; s < decltype(count)::value; ++s) {
          ReadAcross<Kind>(row + s * kColumns, from.stride, to[s * steps + step]);
        }
      }
    };
    int64_t first = 0;
    for (; first + kTogether <= strips; first += kTogether) {
      copy(first, std::integral_constant<int, kTogether>{});
    }
    for (; first < strips; ++first) copy(first, std::integral_constant<int, 1>{});
    for (int64_t step = whole; step < steps; ++step) {
      for (int64_t s = 0; s < strips; ++s) {
        Element padded[Kind::kDepth * kColumns] = {};
        for (int64_t i = 0, k = step * Kind::kDepth; i < Kind::kDepth && k < region.depth;
             ++i, ++k) {
          __builtin_memcpy(padded + i * kColumns, from[k] + s * kColumns,
                           Min(kColumns, region.columns - s * kColumns) * sizeof(Element));
        }
        ReadAcross<Kind>(padded, kColumns, packed[s * steps + step]);
      }
    }
  }

  Upcoming Lines(Region r) const { return LinesOf(w, r.k, r.depth, r.column, r.columns); }
};

template <class Kind, class Element>
void AccumulateRowMajor(const Product& p, const Block& block, const void* x, Sums sums) {
  // Packing few rows of weights at a time reads a long run of each, which memory is quick at. But
  // each such region costs a pass over the sums, so more rows of x call for deeper regions.
  const int band = (block.rows <= 32 ? 32 : block.rows <= 64 ? 64 : 128) / Min(Kind::kDepth, 2);
  const int steps = p.columns <= 64 ? kPackedSteps<Kind> : Min(band, kPackedSteps<Kind>);
  PackedProduct<Kind>(
      block, x,
      RowMajorWeights<Kind, Element>{WeightRows<Element>(p, block), WeightsEnd<Element>(p)}, steps,
      sums);
}

// [N, K] weights.
template <class Kind, class Element>
struct TransposedWeights {
  Rows<const Element> w;
  const Element* end;  // of all the weights

  void Pack(Region region, Step<Kind>* strip) const {
    constexpr int kRun = kDepthRun<Kind>;
    // Columns beyond the last repeat it. Their sums are never stored.
    const Element* rows[kStripColumns<Kind>];
    for (int i = 0; i < kStripColumns<Kind>; ++i) {
      rows[i] = w[region.column + Min(i, region.columns - 1)] + region.k;
    }
    const int64_t depth = region.depth;
    const int64_t whole = depth / kRun * kRun, steps = whole / Kind::kDepth;
    PackTransposed<Kind>(
        [&](int i, int64_t step) { return Kind::AlongDepth(rows[i] + step * Kind::kDepth); }, 0,
        steps, strip);
    if (whole == depth) return;
    RowEnd<Kind> ends[kStripColumns<Kind>];
    for (int i = 0; i < kStripColumns<Kind>; ++i) ends[i].Read(rows[i] + whole, depth - whole, end);
    PackTransposed<Kind>([&](int i, int64_t) { return Kind::AlongDepth(ends[i].values); }, steps,
                         steps + 1, strip);
  }

  Upcoming Lines(Region r) const { return LinesOf(w, r.column, r.columns, r.k, r.depth); }
};

template <class Kind, class Element>
void AccumulateTransposed(const Product& p, const Block& block, const void* x, Sums sums) {
  const TransposedWeights<Kind, Element> weights = {WeightRows<Element>(p, block),
                                                    WeightsEnd<Element>(p)};
  PackedProduct<Kind>(block, x, weights, kPackedSteps<Kind>, sums);
}

}  // namespace bfc::cpu::BFC_ISA
