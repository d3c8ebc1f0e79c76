# The CUDA kernels, and the module that hands them to XLA.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # so that the next attempt looks again
  message(FATAL_ERROR "JAX_BIASFC_CUDA=ON needs nvcc. Put it on PATH, or name it in CUDACXX.")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # machine code for both, and PTX for later GPUs
endif()
enable_language(CUDA)

add_library(bfc_cuda STATIC
  channelwise.cu dense_product.cu device.cu int8_product.cu quantized_product.cu)
# The static runtime looks for the driver only when first called, so the module imports without one.
set_target_properties(bfc_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)
find_package(CUDAToolkit REQUIRED)
target_link_libraries(bfc_cuda PUBLIC bfc_common PRIVATE CUDA::cudart_static)
# Kernels say where they want a fused multiply-add, so that they round as their emulation does.
target_compile_options(bfc_cuda PRIVATE --fmad=false -Xcompiler=-Wall,-Wextra
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  $<$<BOOL:${JAX_BIASFC_WERROR}>:--Werror=all-warnings>)

if(JAX_BIASFC_TESTS)
  add_executable(gpu_test tests/sweep_test.cc)
  target_link_libraries(gpu_test PRIVATE bfc_cuda bfc_sweep CUDA::cudart_static)
endif()

if(JAX_BIASFC_PYTHON)
  nanobind_add_module(_cuda ${module_options} ../cuda_module.cc)
  target_link_libraries(_cuda PRIVATE bfc_cuda bfc_ffi)
  install(TARGETS _cuda LIBRARY DESTINATION jax_biasfc COMPONENT cuda)
endif()
