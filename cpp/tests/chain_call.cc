#include "tests/chain_call.h"

#include "ffi/arguments.h"
#include "ffi/chains.h"

namespace bfc::tests {

void WithChain(const ChainCall& call, const std::function<void(const Chain&)>& use) {
  std::vector<const Array*> arrays = call.operands;
  arrays.insert(arrays.end(), call.results.begin(), call.results.end());
  std::vector<int64_t> sizes(arrays.size());
  std::vector<XLA_FFI_Buffer> buffers(arrays.size());
  std::vector<void*> pointers;
  for (size_t i = 0; i < arrays.size(); ++i) {
    sizes[i] = arrays[i]->size();
    buffers[i].dtype = static_cast<XLA_FFI_DataType>(ffi::XlaType(arrays[i]->type()));
    buffers[i].data = arrays[i]->data(), buffers[i].rank = 1, buffers[i].dims = &sizes[i];
    pointers.push_back(&buffers[i]);
  }
  if (call.first_has_four_bits) buffers[0].dtype = XLA_FFI_DataType_S4;

  std::vector<XLA_FFI_ArgType> operand_kinds(call.operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> result_kinds(call.results.size(), XLA_FFI_RetType_BUFFER);
  XLA_FFI_Args operands = {};
  operands.size = operand_kinds.size(), operands.types = operand_kinds.data();
  operands.args = pointers.data();
  XLA_FFI_Rets results = {};
  results.size = result_kinds.size(), results.types = result_kinds.data();
  results.rets = pointers.data() + operands.size;

  // Copies have no spare room, so AddressSanitizer sees a read past the end of either.
  const std::vector<char> steps(call.steps.begin(), call.steps.end());
  const std::vector<int64_t> program = call.program.all;
  use(ffi::CheckChain({&operands, 0}, {&results, 0}, {steps.data(), steps.size()},
                      {program.data(), program.size()}));
}

}  // namespace bfc::tests
