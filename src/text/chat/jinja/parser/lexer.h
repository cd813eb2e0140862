// Splits a template's source into tokens.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::jinja {

struct Token {
  enum class Type { kText, kPrintBegin, kBlockBegin, kTagEnd, kName, kString, kInteger, kFloat, kSign, kEnd };

  Type type;
  std::string text;  // In a string, escapes are resolved. In a number, underscores are removed.
  int line;
};

// Applies trim_blocks, lstrip_blocks and the `-` and `+` of tags. The last token is kEnd. `line` is kept at the current
// line, so that the caller can say where an error is.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace graft::jinja
