# The CPU kernels, on plain pointers. They need neither Python nor XLA.

find_package(Threads REQUIRED)
add_library(bfc_cpu STATIC
  attention_plan.cc run_attention.cc
  core_model.cc cores.cc huge_pages.cc memory.cc plan.cc read_ahead.cc run_cache.cc run_chain.cc
  run_channelwise.cc run_product.cc run_rows.cc run_strided.cc shared_matrices.cc targets.cc
  threads.cc)
target_sources(bfc_cpu PRIVATE
  boxes.cc convolution_plan.cc convolution_weights.cc run_convolution.cc run_window_gradients.cc
  winograd.cc)
target_link_libraries(bfc_cpu PUBLIC bfc_common Threads::Threads)

if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
else()
  set(processor ${CMAKE_SYSTEM_PROCESSOR})
endif()
string(REGEX REPLACE "^(AMD64|amd64)$" x86_64 processor "${processor}")
string(REGEX REPLACE "^arm64$" aarch64 processor "${processor}")

string(REPLACE "," ";" emulated "${JAX_BIASFC_EMULATE}")
target_compile_definitions(bfc_cpu PRIVATE BFC_EMULATED="${JAX_BIASFC_EMULATE}")

# Sets `flags` to the compiler options that allow `features`, or that emulate them for tests.
function(bfc_feature_flags features)
  list(TRANSFORM features PREPEND -DBFC_HAS_ OUTPUT_VARIABLE flags)
  if(processor STREQUAL "aarch64" AND features)
    list(JOIN features + extensions)
    list(APPEND flags -march=armv8.2-a+${extensions})
  else()
    foreach(feature IN LISTS features)
      if(NOT feature IN_LIST emulated)
        list(APPEND flags -m${feature})
      elseif(feature STREQUAL "avx512bw")
        # At -O1 and above, GCC takes many minutes to split the wide vectors.
        list(APPEND flags -DBFC_EMULATE_${feature} -Wno-psabi -Og)
      else()
        list(APPEND flags -DBFC_EMULATE_${feature})
      endif()
    endforeach()
  endif()
  set(flags ${flags} PARENT_SCOPE)
endfunction()

# Compiles kernels/ once more, for one line of targets.def. The features are the last arguments.
function(bfc_target name architecture extends own header tuning)
  if(NOT architecture MATCHES "^(any|${processor})$")
    return()
  endif()
  set(features ${features_of_${extends}} ${ARGN})
  list(REMOVE_ITEM features true)
  set(features_of_${name} ${features} PARENT_SCOPE)
  bfc_feature_flags("${features}")

  # Each part of the kernels is in this target's namespace, or in the one that `extends` found.
  foreach(part dense floats integers)
    set(${part}_isa ${${part}_isa_of_${extends}})
    if(own STREQUAL "all" OR own STREQUAL part)
      set(${part}_isa ${name})
    endif()
    set(${part}_isa_of_${name} ${${part}_isa} PARENT_SCOPE)
  endforeach()

  add_library(bfc_${name} OBJECT kernels/table.cc)
  if(name STREQUAL integers_isa)
    target_sources(bfc_${name} PRIVATE kernels/int8_product.cc kernels/quantized_product.cc)
    target_sources(bfc_${name} PRIVATE kernels/quantized_convolution.cc kernels/rounded_groups.cc)
  endif()
  if(name STREQUAL dense_isa)
    target_sources(bfc_${name} PRIVATE kernels/float_product.cc)
  endif()
  if(name STREQUAL floats_isa)
    target_sources(bfc_${name} PRIVATE
      kernels/attention.cc kernels/attention_few_rows.cc kernels/attention_many_rows.cc
      kernels/attention_masks.cc
      kernels/channelwise.cc kernels/interleaved_product.cc kernels/row_program.cc
      kernels/scaled_product.cc kernels/strided_product.cc kernels/tiny_product.cc)
    target_sources(bfc_${name} PRIVATE kernels/convolution.cc kernels/winograd.cc)
  endif()
  target_link_libraries(bfc_${name} PRIVATE bfc_common)
  target_compile_definitions(bfc_${name} PRIVATE
    BFC_ISA=${name} BFC_ISA_NAME="${name}"
    BFC_DENSE_ISA=${dense_isa} BFC_FLOAT_ISA=${floats_isa} BFC_INTEGER_ISA=${integers_isa}
    BFC_ISA_HEADER="cpu/isa/${header}.h" BFC_TUNING=${tuning})
  # Kernels say where they want a fused multiply-add: fc_int8 must round twice.
  target_compile_options(bfc_${name} PRIVATE
    -ffp-contract=off -fno-exceptions -fno-math-errno ${flags})
  target_sources(bfc_cpu PRIVATE $<TARGET_OBJECTS:bfc_${name}>)
endfunction()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS targets.def)
file(STRINGS targets.def lines REGEX "^BFC_TARGET")
foreach(line IN LISTS lines)
  string(REGEX MATCHALL "[A-Za-z0-9_]+" columns "${line}")
  list(POP_FRONT columns)
  bfc_target(${columns})
endforeach()
