find_package(hwy REQUIRED GLOBAL)

graft_library(graft_cpu_kernels
  SOURCES activation.cpp adamw.cpp attention.cpp context.cpp cross_entropy.cpp decode_attention.cpp elementwise.cpp
          few_rows.cpp gemm/amx.cpp interleaved.cpp matmul.cpp norm.cpp recurrent/convolution.cpp
          recurrent/delta_rule.cpp recurrent/state_space.cpp row_encodings.cpp simd.cpp stored.cpp
  PUBLIC graft_base hwy::hwy)
set_target_properties(graft_cpu_kernels PROPERTIES UNITY_BUILD OFF) # Highway includes each file again for each target.

# x86 keeps SSE2, AVX2, AVX-512 and AVX-512 with VNNI, and Arm keeps plain NEON (see has_dot_product in simd.h). The
# other targets would add build time and no speed. The tiles hold arrays of vectors, which SVE and RVV don't allow.
set(skipped HWY_SCALAR HWY_SSSE3 HWY_SSE4 HWY_AVX3_ZEN4 HWY_AVX3_SPR HWY_AVX10_2 HWY_ALL_SVE HWY_RVV)
list(APPEND skipped HWY_NEON HWY_NEON_BF16) # Plain NEON is HWY_NEON_WITHOUT_AES.
list(JOIN skipped "|" skipped)
target_compile_definitions(graft_cpu_kernels PUBLIC "HWY_DISABLED_TARGETS=(${skipped})")
target_compile_options(graft_cpu_kernels PRIVATE -funswitch-loops -fopenmp-simd -fno-math-errno
                                                 $<$<CONFIG:Sanitized>:-O1>)
