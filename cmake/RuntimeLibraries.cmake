# graft_runtime_libraries(RESULT [EXECUTABLES files...] [MODULES files...]) is for install scripts. It lists the shared
# libraries that the files load, directly or not, and needs `environment` and CMAKE_OBJDUMP to be set.
cmake_policy(VERSION 3.25...4.0)
if(POLICY CMP0207) # This normalises paths. Without it, CMake warns about each library.
  cmake_policy(SET CMP0207 NEW)
endif()

function(graft_runtime_libraries result)
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_COMMAND ${CMAKE_OBJDUMP})
  # The C library belongs to the system, and libcuda to the driver.
  file(GET_RUNTIME_DEPENDENCIES ${ARGN} DIRECTORIES ${environment}/lib
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|mvec|dl|rt|pthread|resolv|util|cuda)\\.so"
    RESOLVED_DEPENDENCIES_VAR libraries CONFLICTING_DEPENDENCIES_PREFIX conflicting)
  foreach(name IN LISTS conflicting_FILENAMES) # These were found at two paths, such as a link and its target.
    list(APPEND libraries ${environment}/lib/${name})
  endforeach()
  set(${result} ${libraries} PARENT_SCOPE)
endfunction()
