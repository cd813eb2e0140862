graft_library(graft_gguf
  SOURCES ../../formats/gguf.cpp ../adapter_folders.cpp adapter.cpp architecture.cpp describe_mixers.cpp
          describe_positions.cpp model.cpp modelfile.cpp ollama_template.cpp prompts.cpp
          slot.cpp slots.cpp splitting.cpp vocabulary.cpp
  PUBLIC graft_core
  PRIVATE graft_chat)
