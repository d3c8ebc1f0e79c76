#include "cpu/kernels/entries.h"

namespace bfc::cpu::BFC_ISA {

using namespace BFC_DENSE_ISA;
using namespace BFC_INTEGER_ISA;
using namespace BFC_FLOAT_ISA;

const Kernels kKernels = {
    .name = BFC_ISA_NAME,
    .dense = ChooseDense,
    .scaled = ChooseScaled,
    .int8 = ChooseInt8,
    .quantized = ChooseQuantized,
    .tiny = TinyProducts,
    .interleaved = InterleavedBlock,
    .channelwise = MapChannels,
    .channel_sum = SumChannels,
    .strided = MultiplyStrided,
    .rows = RunRowTile,
    .windows = &kWindowKernels,
    .quantized_windows = &kQuantizedWindowKernels,
    .winograd = &kWinogradKernels,
    .attention = &kAttention,
};

}  // namespace bfc::cpu::BFC_ISA
