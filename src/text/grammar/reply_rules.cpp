#include "text/grammar/reply_rules.h"

#include <mutex>

#include "text/grammar/grammar_mask.h"

namespace graft::text {

struct ReplyRules::Parts {
  Parts(Tokenizer its_tokenizer, ReplySyntax its_syntax)
      : tokenizer(std::move(its_tokenizer)), syntax(std::move(its_syntax)), markers(syntax.all_markers()) {}

  const Tokenizer tokenizer;
  const ReplySyntax syntax;
  const std::string markers;
  std::mutex mutex;  // It guards `tokens`.
  std::shared_ptr<const TokenTrie> tokens;
};

ReplyRules::ReplyRules(Tokenizer tokenizer, ReplySyntax syntax)
    : parts_(std::make_shared<Parts>(std::move(tokenizer), std::move(syntax))) {}

const ReplySyntax& ReplyRules::syntax() const { return parts_->syntax; }

bool ReplyRules::is_marker(int32_t token) const {
  const Tokenizer& tokenizer = parts_->tokenizer;
  return tokenizer.is_special(token) && parts_->markers.find(tokenizer.decode({token})) != std::string::npos;
}

MakeTokenMask ReplyRules::masks(ReasoningBlock block, const ContentConstraint& content,
                                const std::string& content_place, const ToolConstraint& tools) const {
  Grammar grammar = reply_grammar(parts_->syntax, block, content, content_place, tools);
  const std::lock_guard lock(parts_->mutex);
  if (!parts_->tokens) parts_->tokens = std::make_shared<const TokenTrie>(parts_->tokenizer, parts_->markers);
  return grammar_masks(std::move(grammar), parts_->tokens);
}

std::string ReplyRules::end_of(const std::vector<int32_t>& prompt) const {
  constexpr int64_t kTokens = 128;  // These hold an empty block, even if each of its bytes is a token.
  return parts_->tokenizer.decode({prompt.end() - std::min(kTokens, std::ssize(prompt)), prompt.end()});
}

}  // namespace graft::text
