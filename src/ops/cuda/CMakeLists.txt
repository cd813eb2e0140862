graft_library(graft_cuda_backend
  SOURCES adapters.cpp attention.cpp backend.cpp batched_decoding.cpp checks.cpp experts.cpp head_loss.cpp linear.cpp
          platform.cpp rowwise.cpp trials.cpp
  PUBLIC graft_core)
graft_library(graft_cuda_emulation SOURCES emulation.cpp PUBLIC graft_cuda_backend PRIVATE graft_emulated_kernels)
set_target_properties(graft_cuda_backend graft_cuda_emulation PROPERTIES EXCLUDE_FROM_ALL ON)

if(GRAFT_CUDA)
  if(NOT TARGET torch_cuda)
    message(FATAL_ERROR "GRAFT_CUDA needs a LibTorch for CUDA, and ${TORCH_INSTALL_PREFIX} has one for the CPU")
  endif()
  graft_library(graft_cuda SOURCES gpu.cpp PUBLIC graft_cuda_backend PRIVATE graft_cuda_kernels CUDA::cudart CUDA::cublas)
  list(JOIN GRAFT_CUDA_ARCHITECTURES ", sm_" targets)
  target_compile_definitions(graft_cuda PRIVATE "GRAFT_CUDA_TARGETS=\"sm_${targets}\"")
else()
  graft_library(graft_cuda SOURCES no_gpu.cpp PUBLIC graft_core)
endif()
