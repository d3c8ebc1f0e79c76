// Picks among the kernels for dense weights, in any kind of arithmetic.

#pragma once

#include "cpu/kernels/dot_product.h"
#include "cpu/kernels/row_major_product.h"

namespace bfc::cpu::BFC_ISA {

// Leaves `prepare` and `finish` to the caller.
template <class Kind, class Element>
ProductKernel DenseKernel(const Product& p, int64_t rows) {
  using Word = typename Kind::Word;
  ProductKernel kernel = {};
  kernel.word_bytes = sizeof(Word);
  kernel.add = AddSums<Word>;
  kernel.column_step = Max(kStripColumns<Kind>, 64);
  kernel.wide = !p.transpose_w || rows > kMaxDotRows;
  kernel.accumulate =
      p.transpose_w ? AccumulateTransposed<Kind, Element> : AccumulateRowMajor<Kind, Element>;
  if constexpr (sizeof(Word) == 4 || sizeof(Element) == 8) {
    if (!kernel.wide) {
      kernel.column_step = kDotColumns;
      kernel.accumulate = AccumulateDots<Kind, Element>;
    }
  }
  return kernel;
}

}  // namespace bfc::cpu::BFC_ISA
