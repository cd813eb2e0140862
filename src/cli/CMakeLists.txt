find_package(CLI11 REQUIRED)
find_package(yaml-cpp REQUIRED GLOBAL)

graft_library(graft_cli_text
  SOURCES adapter_options.cpp completion.cpp corpus.cpp data.cpp data_options.cpp fetch.cpp iteration_log.cpp
          model_card.cpp model_text.cpp option_file.cpp option_values.cpp options.cpp program.cpp report.cpp
          companions.cpp resuming.cpp run_folder.cpp run_settings.cpp suggestion.cpp
  PUBLIC graft_core graft_corpus graft_data graft_hub graft_report
  PRIVATE CLI11::CLI11 yaml-cpp::yaml-cpp)

# The part that includes LibTorch.
graft_library(graft_cli
  SOURCES compute.cpp course.cpp fine_tuning.cpp pretrain.cpp pretrain_options.cpp pretraining.cpp run.cpp
          run_options.cpp train.cpp train_options.cpp unused_gpu.cpp
  SOURCES doctor.cpp eval.cpp export.cpp exporting.cpp generate.cpp serve.cpp serve_options.cpp train_export.cpp
          adapter_base.cpp export_check.cpp serve_shutdown.cpp tuned_model.cpp
  PUBLIC graft_cli_text graft_cpu_ops graft_export
  PRIVATE graft_cuda graft_server graft_status_report)
target_compile_definitions(graft_cli PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")

add_executable(graft main.cpp)
target_link_libraries(graft PRIVATE graft_cli graft_cli_jobs)
target_compile_definitions(graft PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")

add_subdirectory(job)
add_subdirectory(tune)
