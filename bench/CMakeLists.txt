find_package(benchmark REQUIRED)

add_executable(matmul_bench EXCLUDE_FROM_ALL matmul_bench.cpp)
target_link_libraries(matmul_bench PRIVATE graft_cpu_kernels benchmark::benchmark)

add_executable(tokenize_bench EXCLUDE_FROM_ALL tokenize_bench.cpp)
target_link_libraries(tokenize_bench PRIVATE graft_tokenizer)

add_executable(overlap_bench EXCLUDE_FROM_ALL overlap_bench.cpp)
target_link_libraries(overlap_bench PRIVATE graft_cpu_ops)

set_target_properties(matmul_bench tokenize_bench overlap_bench
                      PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_custom_target(graft_benchmarks DEPENDS matmul_bench tokenize_bench overlap_bench)
