find_package(CLI11 REQUIRED)

graft_library(graft_cli_text
  SOURCES arguments.cpp completion.cpp corpus.cpp data.cpp fetch.cpp option_groups.cpp program.cpp
  PUBLIC graft_workflows_text
  PRIVATE CLI11::CLI11)

# The part that includes LibTorch.
graft_library(graft_cli
  SOURCES doctor.cpp eval.cpp export.cpp generate.cpp pretrain.cpp ranks.cpp report.cpp serve.cpp
          serve_shutdown.cpp train.cpp
  PUBLIC graft_cli_text graft_workflows
  PRIVATE graft_cuda graft_megatron)
target_compile_definitions(graft_cli PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")

add_executable(graft main.cpp)
target_link_libraries(graft PRIVATE graft_cli graft_cli_jobs)
target_compile_definitions(graft PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")

add_subdirectory(job)
add_subdirectory(tune)
