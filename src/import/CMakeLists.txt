# ggml's own CMake package would link every one of its back ends too.
find_path(GGML_INCLUDE_DIR ggml.h REQUIRED)
find_library(GGML_BASE_LIBRARY ggml-base REQUIRED)

graft_library(graft_import
  SOURCES gguf_config.cpp gguf_file.cpp gguf_folder.cpp gguf_rope.cpp gguf_tokenizer.cpp gguf_weights.cpp
  PUBLIC graft_core
  PRIVATE graft_gguf graft_tokenizer ${GGML_BASE_LIBRARY})
target_include_directories(graft_import SYSTEM PRIVATE ${GGML_INCLUDE_DIR})
