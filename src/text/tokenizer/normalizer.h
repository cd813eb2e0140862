#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"

namespace graft::text {

// The "normalizer" of tokenizer.json: rewrites text before it is cut into words.
class Normalizer {
 public:
  explicit Normalizer(const Node& node) { read(node); }

  Piece apply(Piece piece, Rewrites& rewrites) const;

 private:
  void read(const Node& node);

  std::vector<std::function<Piece(const Piece&, Rewrites&)>> steps_;
};

// Both take a piece that is not empty. A prefix has the origin of the first character.
Piece prepend(const Piece& piece, std::string_view prefix, Rewrites& rewrites);
Piece replace(const Piece& piece, const Pattern& pattern, std::string_view content, Rewrites& rewrites);

}  // namespace graft::text
