# The CPU kernels, on plain pointers. They need neither Python nor XLA.

find_package(Threads REQUIRED)
add_library(bfc_cpu STATIC
  huge_pages.cc instruction_sets.cc memory.cc run_channelwise.cc run_product.cc threads.cc)
target_link_libraries(bfc_cpu PUBLIC bfc_common Threads::Threads)

# Compiles kernels/ once more, in namespace `name`, over the vocabulary in isa/`header`. A set that
# only adds integer instructions to another, named as its `floats`, shares that one's float kernels.
function(bfc_instruction_set name floats header)
  add_library(bfc_${name} OBJECT
    kernels/int8_product.cc kernels/quantized_product.cc kernels/table.cc)
  if(name STREQUAL floats)
    target_sources(bfc_${name} PRIVATE
      kernels/channelwise.cc kernels/float_product.cc kernels/tiny_product.cc)
  endif()
  target_link_libraries(bfc_${name} PRIVATE bfc_common)
  target_compile_definitions(bfc_${name} PRIVATE
    BFC_ISA=${name} BFC_FLOAT_ISA=${floats} BFC_ISA_NAME="${name}"
    BFC_ISA_HEADER="cpu/isa/${header}")
  # Kernels say where they want a fused multiply-add: fc_int8 must round twice.
  target_compile_options(bfc_${name} PRIVATE -ffp-contract=off -fno-exceptions ${ARGN})
  target_sources(bfc_cpu PRIVATE $<TARGET_OBJECTS:bfc_${name}>)
endfunction()

if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
else()
  set(processor ${CMAKE_SYSTEM_PROCESSOR})
endif()

bfc_instruction_set(portable portable portable.h)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(flags -mavx2 -mfma -mf16c)
  bfc_instruction_set(avx2 avx2 avx2.h ${flags})
  if(JAX_BIASFC_EMULATE_AVX512 AND NOT JAX_BIASFC_EMULATE_AVX512 STREQUAL "VNNI")
    # At -O1 and above, GCC takes many minutes to split the wide vectors.
    list(APPEND flags -DBFC_EMULATE_AVX512 -Wno-psabi -Og)
    target_compile_definitions(bfc_cpu PRIVATE BFC_EMULATE_AVX512)
  else()
    list(APPEND flags -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
  if(JAX_BIASFC_EMULATE_AVX512)
    set(vnni -DBFC_EMULATE_VNNI)
    target_compile_definitions(bfc_cpu PRIVATE BFC_EMULATE_VNNI)
  else()
    set(vnni -mavx512vnni)
  endif()
  bfc_instruction_set(avx512bw avx512bw avx512.h ${flags})
  bfc_instruction_set(avx512 avx512bw avx512.h ${flags} ${vnni} -DBFC_VNNI)
elseif(processor MATCHES "^(aarch64|arm64)$")
  bfc_instruction_set(neon neon neon.h)
  bfc_instruction_set(neon_dot neon neon.h -march=armv8.2-a+dotprod)
endif()
