#include "server/api/prompt_length.h"

#include <algorithm>
#include <utility>

namespace graft::server {

bool is_far_too_long(std::string_view text, const text::Tokenizer& tokenizer, int64_t most_tokens) {
  // The text is tokenised a piece at a time. Splitting changes only the tokens near the split, at worst turning one
  // long token into many short ones. Each piece's count is reduced by this allowance, so that it isn't an overestimate.
  constexpr int64_t kAllowancePerSplit = 128;
  constexpr size_t kCountedPieceBytes = 32 << 10;
  if (std::cmp_less_equal(text.size(), most_tokens)) return false;
  int64_t tokens = 0;
  while (text.size() > kCountedPieceBytes && tokens <= most_tokens) {
    size_t end = kCountedPieceBytes;
    while (end > kCountedPieceBytes - 3 && (text[end] & 0xC0) == 0x80) --end;  // Back to the start of a character.
    const int64_t count = std::ssize(tokenizer.encode(text.substr(0, end), text::Tokenizer::Specials::kNone).ids);
    tokens += std::max<int64_t>(0, count - kAllowancePerSplit);
    text.remove_prefix(end);
  }
  return tokens > most_tokens;
}

}  // namespace graft::server
