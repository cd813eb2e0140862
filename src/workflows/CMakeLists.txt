graft_library(graft_workflows_text
  SOURCES build_corpus.cpp preview_data.cpp inputs/data_spec.cpp inputs/model_folder.cpp inputs/model_text.cpp
          inputs/run_settings.cpp fine_tune/adapter_spec.cpp fine_tune/model_card.cpp pretrain/spec.cpp
          run/card_results.cpp run/folder.cpp run/resuming.cpp run/saved_files.cpp run/spec.cpp
  PUBLIC graft_core graft_corpus graft_data graft_hub graft_import graft_option_tables graft_report graft_tracking
  PRIVATE yaml-cpp::yaml-cpp)

# The part that includes LibTorch.
graft_library(graft_workflows
  SOURCES fine_tune/fine_tune.cpp fine_tune/model.cpp fine_tune/schedule.cpp fine_tune/spec.cpp
          fine_tune/training_data.cpp pretrain/model.cpp pretrain/pretrain.cpp
          run/folder_observer.cpp run/planning.cpp run/run.cpp
  SOURCES evaluate/evaluate.cpp evaluate/findings.cpp evaluate/own_rows.cpp evaluate/samples.cpp evaluate/scoring.cpp
          generate.cpp predict.cpp
  SOURCES export/after_training.cpp export/check.cpp export/export.cpp export/spec.cpp
          inputs/adapter_base.cpp inputs/compute.cpp inputs/tuned_model.cpp inputs/unused_gpu.cpp
          serve/serve.cpp serve/spec.cpp
  PUBLIC graft_workflows_text graft_cpu_ops graft_execute graft_export graft_server
  PRIVATE graft_cuda graft_status_report)
