// The "pre_tokenizer" of tokenizer.json, which splits text into words. Merges never cross a word's boundary.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/piece.h"

namespace graft::text {

class Node;

class PreTokenizer {
 public:
  explicit PreTokenizer(const Node& node) { read(node); }

  // No word is empty. Byte-level words stay as raw bytes; the vocabulary is converted to raw bytes instead, once.
  std::vector<Piece> split(const Piece& piece, Rewrites& rewrites) const;
  bool is_byte_level() const { return is_byte_level_; }

 private:
  void read(const Node& node);
  void read_byte_level(const Node& node);
  void read_metaspace(const Node& node);

  std::vector<std::function<void(std::vector<Piece>&, Rewrites&)>> steps_;
  bool is_byte_level_ = false;
};

// Where Metaspace, which is both a pre-tokenizer and a decoder, puts a space that the text didn't have.
enum class PrependScheme { kAlways, kFirst, kNever };
PrependScheme read_prepend_scheme(const Node& metaspace);
std::string read_character(const Node& node);

}  // namespace graft::text
