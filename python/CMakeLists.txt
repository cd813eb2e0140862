# The Python module. `pip install` builds it from here: the job client, and nothing that needs LibTorch.
cmake_minimum_required(VERSION 3.25)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH root)

option(GRAFT_CONDA "Take the compiler and the libraries from conda-forge, as `make` does" ON)
if(GRAFT_CONDA)
  execute_process(COMMAND ${root}/scripts/with-env.sh client sh -c [[printf %s "$CXX;$CMAKE_PREFIX_PATH"]]
                  OUTPUT_VARIABLE environment COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT environment CMAKE_CXX_COMPILER)
  list(APPEND CMAKE_PREFIX_PATH ${environment})
endif()
project(graft_python LANGUAGES CXX)

set(PROJECT_SOURCE_DIR ${root})
set(GRAFT_UNITY ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include(${root}/cmake/Targets.cmake)
set(CMAKE_CXX_FLAGS_RELEASE -DNDEBUG) # Nothing here takes any time to run, so it is not optimised.
set(GRAFT_CORE_ONLY ${GRAFT_CONDA}) # So base takes fmt as headers, not as a library that needs a new libstdc++.
add_subdirectory(${root}/src/base base EXCLUDE_FROM_ALL)
add_subdirectory(${root}/src/net net EXCLUDE_FROM_ALL)
add_subdirectory(${root}/src/jobs jobs EXCLUDE_FROM_ALL)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_jobs STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS bindings.cpp)
target_link_libraries(_jobs PRIVATE graft_jobs)
if(GRAFT_CONDA) # The system's libstdc++ may be older than this compiler, and another module may have loaded it.
  target_link_options(_jobs PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endif()
set_target_properties(_jobs PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _jobs LIBRARY DESTINATION graft)
include(Licenses.cmake)
