# Tests of the kernels on plain pointers. docs/development.md says how to run them.

add_library(bfc_sweep STATIC
  arrays.cc products.cc sweep.cc sweep_cache.cc sweep_channelwise.cc sweep_dense.cc sweep_int8.cc
  sweep_quantized.cc sweep_rows.cc sweep_scaled.cc sweep_values.cc sweep_convolutions.cc
  sweep_attention.cc sweep_strided.cc)
target_link_libraries(bfc_sweep PUBLIC bfc_common)
# The oracles take most of a run, so they are optimized and uninstrumented in every build. As one
# unit, they parse the standard headers once, and inline the arrays' accessors.
target_compile_options(bfc_sweep PRIVATE -O2 -g0 -fno-sanitize=all -ffp-contract=off)
set_target_properties(bfc_sweep PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(kernel_test kernel_test.cc)
target_link_libraries(kernel_test PRIVATE bfc_cpu bfc_sweep)

# The one test that needs XLA's headers.
if(TARGET bfc_ffi)
  add_executable(chain_test chain_call.cc chain_examples.cc chain_faults.cc chain_test.cc)
  target_link_libraries(chain_test PRIVATE bfc_cpu bfc_ffi bfc_sweep)
  # These only build lists, which would take longer to optimize and instrument than the parser does.
  set_source_files_properties(chain_examples.cc chain_faults.cc
    PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")
endif()

add_executable(plan_test plan_test.cc plan_cached.cc)
target_link_libraries(plan_test PRIVATE bfc_cpu)

# Built from the one source, so that a ThreadSanitizer build need not compile the kernels.
find_package(Threads REQUIRED)
add_executable(thread_test thread_test.cc ../cpu/read_ahead.cc ../cpu/threads.cc)
target_link_libraries(thread_test PRIVATE bfc_common Threads::Threads)
