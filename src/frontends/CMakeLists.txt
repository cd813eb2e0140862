graft_library(graft_megatron SOURCES megatron/flags.cpp megatron/iteration_log.cpp PUBLIC graft_workflows_text)

graft_library(graft_torchtune_text
  SOURCES torchtune/config/built_in.cpp torchtune/config/config.cpp torchtune/config/losses.cpp
          torchtune/config/recipe.cpp
          torchtune/config/unused_keys.cpp torchtune/config/yaml.cpp
          torchtune/dataset/prompt_layout.cpp torchtune/dataset/samples.cpp torchtune/dataset/source_rows.cpp
          torchtune/dataset/turns.cpp torchtune/dataset/unread_parts.cpp
  PUBLIC graft_data graft_hub graft_option_tables
  PRIVATE yaml-cpp::yaml-cpp Threads::Threads)

# The part that includes LibTorch.
graft_library(graft_torchtune
  SOURCES torchtune/epoch_folder.cpp torchtune/observers.cpp torchtune/output_folder.cpp torchtune/run.cpp
          ${PROJECT_SOURCE_DIR}/src/formats/torch_save.cpp
  PUBLIC graft_torchtune_text graft_workflows)
