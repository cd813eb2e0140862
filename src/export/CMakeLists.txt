add_subdirectory(gguf)

graft_library(graft_export
  SOURCES fidelity.cpp merged.cpp published_files.cpp replica.cpp staging.cpp token_changes.cpp vllm.cpp
  PUBLIC graft_core graft_gguf
  PRIVATE graft_cpu_ops graft_tokenizer)
