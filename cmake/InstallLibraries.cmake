# Copies the libraries that the programs load into lib/graft, and lists them in `bundled_libraries`. `cmake --install`
# runs this, with `programs` and `environment` set by Install.cmake.
include(${CMAKE_CURRENT_LIST_DIR}/RuntimeLibraries.cmake)

# MKL, LibTorch and CUDA open these with dlopen, so no program or library names them.
set(patterns
  libmkl_def.so.* libmkl_mc3.so.* libmkl_avx*.so.* libmkl_vml_*.so.* libmkl_core.so.* libmkl_intel_lp64.so.*
  libmkl_intel_thread.so.* libmkl_gnu_thread.so.* libmkl_sequential.so.*
  libcaffe2_nvrtc.so libtorch_cuda_linalg.so libnvrtc-builtins.so.* libcudnn_*.so.*)
list(TRANSFORM patterns PREPEND ${environment}/lib/)
file(GLOB opened_later ${patterns})

graft_runtime_libraries(bundled_libraries EXECUTABLES ${programs} MODULES ${opened_later})
list(APPEND bundled_libraries ${opened_later})
file(INSTALL ${bundled_libraries} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib/graft
     USE_SOURCE_PERMISSIONS FOLLOW_SYMLINK_CHAIN MESSAGE_NEVER)

foreach(program IN LISTS programs)
  cmake_path(GET program FILENAME name)
  file(RPATH_SET FILE $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/${name} NEW_RPATH [[$ORIGIN/../lib/graft]])
endforeach()
