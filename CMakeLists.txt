cmake_minimum_required(VERSION 3.24)
project(jax_biasfc LANGUAGES CXX)

option(JAX_BIASFC_CUDA "Build the CUDA kernels too; needs nvcc" OFF)
option(JAX_BIASFC_PYTHON "Build the Python modules" ON)
option(JAX_BIASFC_TESTS "Build the C++ tests" OFF)
option(JAX_BIASFC_WERROR "Treat warnings as errors" OFF)
set(JAX_BIASFC_EMULATE "" CACHE STRING "For tests: x86 features to emulate, with commas between")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(bfc_common INTERFACE)
target_include_directories(bfc_common INTERFACE cpp)
# A switch that leaves out one of the types would compute with the wrong one.
target_compile_options(bfc_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;$<$<BOOL:${JAX_BIASFC_WERROR}>:-Werror>>")

add_subdirectory(cpp/cpu)

if(JAX_BIASFC_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
    ${SKBUILD_SABI_COMPONENT})
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(nanobind CONFIG REQUIRED)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib.version as v; print(v.__version__)"
    OUTPUT_VARIABLE jaxlib_version OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

  add_library(bfc_ffi STATIC
    cpp/ffi/arguments.cc cpp/ffi/attention_arguments.cc cpp/ffi/chains.cc cpp/ffi/images.cc)
  target_include_directories(bfc_ffi SYSTEM PUBLIC ${jaxlib_dir}/include)
  target_link_libraries(bfc_ffi PUBLIC bfc_common)
  target_compile_definitions(bfc_ffi INTERFACE BFC_JAXLIB_VERSION="${jaxlib_version}")

  # nanobind takes whichever of the first two this Python allows: the stable ABI from 3.12 on, so
  # that one wheel serves every later Python, or no GIL where Python is built without one.
  set(module_options STABLE_ABI FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS)
  nanobind_add_module(_cpu ${module_options} cpp/cpu_module.cc)
  target_link_libraries(_cpu PRIVATE bfc_cpu bfc_ffi)
  install(TARGETS _cpu LIBRARY DESTINATION jax_biasfc)
endif()

if(JAX_BIASFC_TESTS)
  add_subdirectory(cpp/tests)
  add_subdirectory(cpp/cuda/tests EXCLUDE_FROM_ALL)
endif()

if(JAX_BIASFC_CUDA)
  add_subdirectory(cpp/cuda)
endif()
