add_subdirectory(gguf)

graft_library(graft_export
  SOURCES adapter_folders.cpp drift.cpp merged.cpp staging.cpp token_changes.cpp vllm.cpp
  PUBLIC graft_core graft_gguf
  PRIVATE graft_tokenizer)
target_precompile_headers(graft_export REUSE_FROM graft_core)
set_source_files_properties(adapter_folders.cpp staging.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
