#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

class Node;

// What splitting and replacing look for: a literal text or a regular expression.
class Pattern {
 public:
  static Pattern literal(std::string_view text);
  static Pattern regex(std::string_view oniguruma_pattern);
  static Pattern read(const Node& node);  // {"String": ...} or {"Regex": ...}

  // Replaces `matches` with those in `text`, which is valid UTF-8. They don't overlap, and may be empty.
  void find_all(std::string_view text, std::vector<Span>& matches) const;

 private:
  class Regex;
  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace graft::text
