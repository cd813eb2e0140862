graft_library(graft_parallel
  SOURCES backend.cpp launch.cpp local_ranks.cpp nccl_environment.cpp socket.cpp watch.cpp world.cpp
  PUBLIC graft_base torch)

# ProcessGroupGloo.hpp includes these Gloo headers, which LibTorch doesn't ship. Each stand-in includes our
# declarations.
set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header} CONTENT "#include \"parallel/gloo_declarations.h\"\n")
endforeach()
target_include_directories(graft_parallel PRIVATE ${stand_ins})

if(GRAFT_CUDA)
  # We must link the same NCCL that LibTorch loads. The PyTorch wheel keeps its NCCL in a package beside it.
  set(wheel_nccl ${TORCH_INSTALL_PREFIX}/../nvidia/nccl)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${wheel_nccl}/include REQUIRED)
  find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${wheel_nccl}/lib REQUIRED)
  target_sources(graft_parallel PRIVATE nccl.cpp)
  target_include_directories(graft_parallel SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(graft_parallel PRIVATE ${NCCL_LIBRARY})
else()
  target_sources(graft_parallel PRIVATE no_nccl.cpp)
  set_source_files_properties(no_nccl.cpp PROPERTIES UNITY_GROUP graft_parallel_1)
endif()
