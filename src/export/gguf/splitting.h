// llama.cpp reads no normaliser or pre-tokenizer from a file. It has its own, and the file names one.
#pragma once

#include <string>

#include "text/tokenizer/node.h"

namespace graft::exporting::gguf {

struct Splitting {
  bool byte_level = false;  // Otherwise SentencePiece's: spaces become marks, and the text is one word.
  std::string name = "default";
  bool only_for_ascii = false;  // llama.cpp's patterns know the case of ASCII letters only.
};

// Returns llama.cpp's pre-tokenizer that splits as this tokenizer.json does. If there is none, an InputError names the
// step.
Splitting recognise_splitting(const text::Node& tokenizer);

}  // namespace graft::exporting::gguf
