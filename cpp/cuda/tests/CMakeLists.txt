# The CUDA kernels' source, compiled for the host. It needs GCC, and no CUDA toolkit.

add_library(bfc_shim STATIC shim.cc)
target_link_libraries(bfc_shim PUBLIC bfc_common)
target_compile_options(bfc_shim PUBLIC -ffp-contract=off -fno-strict-aliasing
  PRIVATE -O2 -fno-sanitize=all -fno-builtin-memset -fcf-protection=none)

add_executable(shim_test shim_test.cc)
target_link_libraries(shim_test PRIVATE bfc_shim)

set(products ../dense_product.cu ../int8_product.cu ../quantized_product.cu)
set_source_files_properties(../channelwise.cu ${products} PROPERTIES LANGUAGE CXX)
add_library(bfc_emulated OBJECT sweep_test.cc ${products})
target_compile_definitions(bfc_emulated PRIVATE BFC_EMULATED)
target_link_libraries(bfc_emulated PUBLIC bfc_shim bfc_sweep)

add_executable(emulated_test ../channelwise.cu)
target_link_libraries(emulated_test PRIVATE bfc_emulated)

# The same with an indexing fault, which the sweep must catch: a tail that is one element too long.
set(planted ${CMAKE_CURRENT_BINARY_DIR}/planted.cc)
add_custom_command(OUTPUT ${planted} DEPENDS ../channelwise.cu VERBATIM
  COMMAND sed "s/Filled(size - /Filled(size + 1 - /" ${CMAKE_CURRENT_SOURCE_DIR}/../channelwise.cu
          > ${planted})
add_executable(planted_test ${planted})
target_compile_options(planted_test PRIVATE -O0)
target_link_libraries(planted_test PRIVATE bfc_emulated)
