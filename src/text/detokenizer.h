// Decodes a generated reply token by token, for streaming.
#pragma once

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

// Each token takes constant time. The reply continues a prompt, so it keeps the leading space that some tokenizers drop
// from the start of a text.
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer);

  // Returns a token's bytes, which may begin or end inside a character.
  std::string bytes_of(int32_t id) const;
  // Returns the characters that this token completes. The result is always valid UTF-8.
  std::string add(int32_t id);
  // Returns U+FFFD if the reply ends inside a character, and otherwise nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  // Any token that isn't blank. Each token is decoded after it, so that the decoder doesn't treat it as the start of a
  // text.
  int32_t anchor_ = 0;
  size_t anchor_size_ = 0;
  std::string unfinished_;
};

// Replaces each invalid sequence with U+FFFD, as Python's errors="replace" does.
std::string with_valid_utf8(std::string bytes);

}  // namespace graft::text
