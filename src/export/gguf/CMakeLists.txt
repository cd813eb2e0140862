graft_library(graft_gguf
  SOURCES ../../formats/gguf.cpp adapter.cpp architecture.cpp model.cpp prompts.cpp slots.cpp splitting.cpp
          vocabulary.cpp
  PUBLIC graft_core
  PRIVATE graft_chat)
target_precompile_headers(graft_gguf REUSE_FROM graft_core)
set_source_files_properties(architecture.cpp prompts.cpp splitting.cpp vocabulary.cpp
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
