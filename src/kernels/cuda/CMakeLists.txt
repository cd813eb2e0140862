# The kernels, built by the host's compiler. The emulator is a separate library without sanitizers, which its stack
# switching would confuse.
graft_library(graft_emulator SOURCES emulator.cpp)
target_compile_options(graft_emulator PRIVATE -O2 -fno-sanitize=all)
graft_library(graft_emulated_kernels SOURCES emulated.cpp PUBLIC graft_emulator)
target_compile_options(graft_emulated_kernels PRIVATE -fno-strict-aliasing)

# The kernels, built by nvcc. This is a custom command and not CMake's CUDA language, so that a CPU build needs no nvcc
# until this target is asked for, and so that the tests check the very command that a GPU build uses.
if(CMAKE_CUDA_COMPILER) # A LibTorch for CUDA has already found the matching nvcc.
  set(nvcc ${CMAKE_CUDA_COMPILER})
else()
  set(nvcc ${PROJECT_SOURCE_DIR}/scripts/nvcc.sh)
endif()

# Nothing here needs more than the oldest architecture has, so one PTX serves them all, and any newer GPU.
set(architectures ${GRAFT_CUDA_ARCHITECTURES})
list(SORT architectures COMPARE NATURAL)
list(GET architectures 0 oldest)
list(JOIN architectures ",sm_" machines)
set(options -std=c++20 -O2 --threads 0 --expt-relaxed-constexpr -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}/src
            "-gencode=arch=compute_${oldest},code=[sm_${machines},compute_${oldest}]"
            -Xcompiler=-fPIC,-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(GRAFT_WERROR)
  list(APPEND options --Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warning-as-error)
endif()

add_custom_command(
  OUTPUT gpu.o
  COMMAND ${nvcc} ${options} -MD -MF gpu.d -MT ${CMAKE_CURRENT_BINARY_DIR}/gpu.o -c ${CMAKE_CURRENT_SOURCE_DIR}/gpu.cu -o gpu.o
  DEPENDS gpu.cu
  DEPFILE gpu.d
  COMMENT "Compiling the CUDA kernels for sm_${machines}"
  VERBATIM)
add_library(graft_cuda_kernels STATIC gpu.o)
set_target_properties(graft_cuda_kernels PROPERTIES LINKER_LANGUAGE CXX)
