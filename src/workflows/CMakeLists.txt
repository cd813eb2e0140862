set(REWARD_SERVER ${PROJECT_SOURCE_DIR}/python/graft/_reward_server.py)
file(READ ${REWARD_SERVER} REWARD_SERVER_CODE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${REWARD_SERVER})
file(CONFIGURE OUTPUT reward_server.inc CONTENT "R\"python(@REWARD_SERVER_CODE@)python\"\n" @ONLY)

graft_library(graft_workflows_text
  SOURCES build_corpus.cpp preview_data.cpp inputs/data_spec.cpp inputs/model_folder.cpp inputs/model_text.cpp
          inputs/run_settings.cpp fine_tune/adapter_spec.cpp fine_tune/model_card.cpp pretrain/spec.cpp
          run/card_results.cpp run/folder.cpp run/resuming.cpp run/saved_files.cpp run/spec.cpp
  SOURCES evaluate/same_answer.cpp fine_tune/objective_spec.cpp inputs/constraint_spec.cpp rollouts/advantages.cpp
          rollouts/python_rewards.cpp rollouts/rewards.cpp
  PUBLIC graft_core graft_corpus graft_data graft_grammar graft_hub graft_import graft_option_tables graft_report
         graft_tracking
  PRIVATE yaml-cpp::yaml-cpp)
target_include_directories(graft_workflows_text PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# The part that includes LibTorch.
graft_library(graft_workflows
  SOURCES fine_tune/fine_tune.cpp fine_tune/model.cpp fine_tune/schedule.cpp fine_tune/spec.cpp
          fine_tune/training_data.cpp pretrain/model.cpp pretrain/pretrain.cpp
          run/folder_observer.cpp run/planning.cpp run/run.cpp
  SOURCES fine_tune/consulted_model.cpp fine_tune/workload.cpp rollouts/answer_prompts.cpp
          rollouts/completion_sampler.cpp rollouts/reward_completions.cpp
  SOURCES evaluate/evaluate.cpp evaluate/findings.cpp evaluate/own_rows.cpp evaluate/samples.cpp evaluate/scoring.cpp
          generate.cpp predict.cpp
  SOURCES export/after_training.cpp export/check.cpp export/export.cpp export/spec.cpp
          inputs/adapter_base.cpp inputs/compute.cpp inputs/tuned_model.cpp inputs/unused_gpu.cpp
          serve/serve.cpp serve/spec.cpp
  PUBLIC graft_workflows_text graft_cpu_ops graft_execute graft_export graft_server
  PRIVATE graft_cuda graft_status_report)
