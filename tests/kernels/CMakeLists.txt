graft_test(kernels_test
  SOURCES adamw_test.cpp amx_test.cpp attention_test.cpp head_loss_test.cpp interleaved_test.cpp matmul_test.cpp
          rowwise_test.cpp simd_test.cpp stored_test.cpp support.cpp
  LIBRARIES graft_cpu_kernels)
# The reference loops are most of these tests' time, above all under an emulator.
target_compile_options(kernels_test PRIVATE -Og)
