graft_library(graft_parallel
  SOURCES backend.cpp launch.cpp local_ranks.cpp socket.cpp watch.cpp world.cpp
  PUBLIC graft_base torch)

# The Gloo headers that ProcessGroupGloo.hpp includes and LibTorch leaves out.
set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT ${stand_ins}/gloo/${header} CONTENT "#include \"parallel/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(backend.cpp PROPERTIES INCLUDE_DIRECTORIES ${stand_ins})
