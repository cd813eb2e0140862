// From prompts and answers to tokens. A prompt's tokens are those that serving gives it, whatever follows.
#pragma once

#include "data/example.h"
#include "text/chat/chat_template.h"

namespace graft::data {

// Text that no template wrote. It follows the tokenizer's own setting for what goes before it, and gets nothing after.
text::Encoding encode_raw(const text::Tokenizer& tokenizer, std::string_view raw);

// Adds the tokenizer's EOS, trained, unless the example ends in it.
void end_with_eos(Example& example, const text::Tokenizer& tokenizer);

// One sequence, in which only the answer is trained. `prompt` is the encoding of exchange.prompt.
Example encode_exchange(const text::Tokenizer& tokenizer, const text::Encoding& prompt, const text::Exchange& exchange);

// Encodes one template's prompts. No token reaches across a special one, so a prompt keeps the tokens of the one before
// it up to the last special token that they share. A system prompt is then not encoded again for each row, nor a
// chat's start for each answer. For one thread at a time.
class PromptEncoder {
 public:
  // Valid until the next call.
  const text::Encoding& encode(const text::Tokenizer& tokenizer, std::string_view prompt);

 private:
  std::string text_;
  text::Encoding encoding_;
};

}  // namespace graft::data
