#include BFC_ISA_HEADER
#include "cpu/kernels/entries.h"

namespace bfc::cpu::BFC_ISA {

const Kernels kKernels = {kName,        ChooseDense, ChooseInt8, ChooseQuantized,
                          TinyProducts, MapChannels, SumChannels};

}  // namespace bfc::cpu::BFC_ISA
