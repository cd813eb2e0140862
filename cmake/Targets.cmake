set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_library(graft_options INTERFACE)
target_include_directories(graft_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(graft_options INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                                               $<$<BOOL:${GRAFT_WERROR}>:-Werror>)

# graft_library(NAME SOURCES files... [PUBLIC targets...] [PRIVATE targets...])
function(graft_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC graft_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
