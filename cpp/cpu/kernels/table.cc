#include "cpu/kernels/entries.h"

namespace bfc::cpu::BFC_ISA {

using namespace BFC_DENSE_ISA;
using namespace BFC_INTEGER_ISA;
using namespace BFC_FLOAT_ISA;

const Kernels kKernels = {BFC_ISA_NAME,    ChooseDense,  ChooseScaled,     ChooseInt8,
                          ChooseQuantized, TinyProducts, InterleavedBlock, MapChannels,
                          SumChannels,     RunRowTile};

}  // namespace bfc::cpu::BFC_ISA
