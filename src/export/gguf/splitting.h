// llama.cpp reads no normaliser or pre-tokenizer from a file. It has its own, and the file names one.
#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/node.h"

namespace graft::exporting::gguf {

// One of llama.cpp's byte-level pre-tokenizers.
struct KnownSplitting {
  std::vector<std::string> names;     // An export writes the first.
  std::vector<std::string> patterns;  // Each pattern splits the pieces that the previous one made.
  bool ignores_merges = false;
  bool only_for_ascii = false;
};

std::vector<KnownSplitting> known_splittings();

struct Splitting {
  bool byte_level = false;  // Otherwise SentencePiece's: spaces become marks, and the text is one word.
  std::string name = "default";
  bool only_for_ascii = false;  // llama.cpp's patterns know the case of ASCII letters only.
};

// Returns llama.cpp's pre-tokenizer that splits as this tokenizer.json does. If there is none, an InputError names the
// step.
Splitting recognise_splitting(const text::Node& tokenizer);

}  // namespace graft::exporting::gguf
