find_package(Threads REQUIRED GLOBAL)
find_package(yaml-cpp REQUIRED GLOBAL)

graft_library(graft_status_report SOURCES status_report.cpp PUBLIC graft_base PRIVATE graft_net Threads::Threads)

# The local back end runs the very runtimes that a cluster is given.
foreach(file ../../deploy/runtimes/graft.yaml ../../deploy/runtimes/torchtune.yaml local/frameworks.yaml)
  file(READ ${file} text)
  string(APPEND RUNTIMES "---\n${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
file(CONFIGURE OUTPUT runtimes.inc CONTENT "R\"yaml(@RUNTIMES@)yaml\"\n" @ONLY)

graft_library(graft_jobs
  SOURCES client.cpp command.cpp credentials.cpp document.cpp programs.cpp resources.cpp runtime.cpp submission.cpp
          torchtune.cpp validation.cpp
          kubernetes/api.cpp kubernetes/backend.cpp kubernetes/config.cpp kubernetes/login.cpp
          local/backend.cpp local/pods.cpp local/runtimes.cpp local/supervisor.cpp
  PUBLIC graft_base
  PRIVATE graft_base64 graft_net Threads::Threads yaml-cpp::yaml-cpp)
target_include_directories(graft_jobs SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(graft_jobs PRIVATE -O0) # It only waits for servers and processes.
