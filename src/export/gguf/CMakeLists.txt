graft_library(graft_gguf
  SOURCES ../../formats/gguf.cpp ../adapter_folders.cpp adapter.cpp architecture.cpp model.cpp prompts.cpp slots.cpp
          splitting.cpp vocabulary.cpp
  PUBLIC graft_core
  PRIVATE graft_chat)
