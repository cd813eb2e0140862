// The layout of one model's replies, and the masks that constrain them.
#pragma once

#include "base/token_mask.h"
#include "text/grammar/reply_grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

// It is cheap to copy, and safe to use from many threads.
class ReplyRules {
 public:
  // The default syntax is that of plain text, with no reasoning and no calls.
  explicit ReplyRules(Tokenizer tokenizer, ReplySyntax syntax = {});

  const ReplySyntax& syntax() const;
  // Whether the token is a special one that has a part in the syntax, so that a parser must see it.
  bool is_marker(int32_t token) const;
  // Takes and throws what reply_grammar does. The first call also sorts the vocabulary.
  MakeTokenMask masks(ReasoningBlock block, const ContentConstraint& content, const std::string& content_place,
                      const ToolConstraint& tools = {}) const;

  // Returns as much of a prompt's text as says whether it leaves a reasoning block open.
  std::string end_of(const std::vector<int32_t>& prompt) const;

 private:
  struct Parts;

  std::shared_ptr<Parts> parts_;
};

}  // namespace graft::text
