#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft::jinja {

struct Token {
  enum class Type { kText, kPrintBegin, kBlockBegin, kTagEnd, kName, kString, kInteger, kFloat, kSign, kEnd };

  Type type;
  std::string text;  // A string's escapes are resolved, and a number's underscores are gone.
  int line;
};

// Applies trim_blocks, lstrip_blocks and the `-` and `+` of tags. The last token is kEnd.
// `line` follows the work, so that the caller can place an error.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace graft::jinja
