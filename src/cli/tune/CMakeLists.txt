graft_library(graft_tune_text
  SOURCES built_in.cpp commands.cpp config.cpp prompt_layout.cpp recipe.cpp samples.cpp source_rows.cpp torchrun.cpp
          turns.cpp unread_parts.cpp unused_keys.cpp yaml.cpp
  PUBLIC graft_cli_text
  PRIVATE yaml-cpp::yaml-cpp Threads::Threads)

# The part that includes LibTorch.
graft_library(graft_tune
  SOURCES epoch_folder.cpp output_folder.cpp run.cpp ${PROJECT_SOURCE_DIR}/src/formats/torch_save.cpp
  PUBLIC graft_cli graft_tune_text)

add_executable(tune main.cpp)
target_link_libraries(tune PRIVATE graft_tune)
