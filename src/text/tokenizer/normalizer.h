// The "normalizer" of tokenizer.json, which rewrites text before it is split into words.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

namespace graft::text {

class Normalizer {
 public:
  explicit Normalizer(const Node& node) { read(node); }

  Piece apply(Piece piece, Rewrites& rewrites) const;

 private:
  void read(const Node& node);

  std::vector<std::function<Piece(const Piece&, Rewrites&)>> steps_;
};

// For both functions, `piece` must not be empty. A prefix gets the origin of the first character.
Piece prepend(const Piece& piece, std::string_view prefix, Rewrites& rewrites);
Piece replace(const Piece& piece, const Pattern& pattern, std::string_view content, Rewrites& rewrites);

}  // namespace graft::text
