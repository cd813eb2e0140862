// The patterns of tokenizer.json's Split and Replace steps.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

class Node;

// A literal text or a regular expression.
class Pattern {
 public:
  static Pattern literal(std::string_view text);
  static Pattern regex(std::string_view oniguruma_pattern);
  static Pattern read(const Node& node);  // {"String": ...} or {"Regex": ...}

  // Sets `matches` to the matches in `text`, which must be valid UTF-8. They don't overlap, and a match may be empty.
  void find_all(std::string_view text, std::vector<Span>& matches) const;

 private:
  class Regex;
  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace graft::text
