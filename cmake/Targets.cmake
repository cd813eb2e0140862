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
# So that another checkout compiles to the same objects, and finds them in ccache.
target_compile_options(graft_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)
# On Arm, GCC's defaults are an unsigned char, and a * b + c in one rounding. Formats that are compared bit for bit with
# other tools' must come out as they do on x86. The kernels ask for their multiply-adds by name.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_compile_options(graft_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fsigned-char -ffp-contract=off>)
endif()
# GCC takes a source that a unit includes for a header.
target_compile_options(graft_options INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

# graft_library(NAME SOURCES files... [SOURCES files...]... [PUBLIC targets...] [PRIVATE targets...])
# Most of a file's compile time goes to library headers, so each list of SOURCES is compiled as one unit.
function(graft_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC graft_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})

  set_target_properties(${name} PROPERTIES UNITY_BUILD ${GRAFT_UNITY} UNITY_BUILD_MODE GROUP)
  set(unit 0)
  foreach(argument IN LISTS ARGN)
    if(argument STREQUAL "SOURCES")
      math(EXPR unit "${unit} + 1")
    elseif(argument IN_LIST ARG_SOURCES)
      set_source_files_properties(${argument} PROPERTIES UNITY_GROUP ${name}_${unit})
    endif()
  endforeach()
endfunction()
