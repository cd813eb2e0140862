// Tokenises prompts and answers. A prompt gets the same tokens as in serving, whatever answer follows it.
#pragma once

#include "data/example.h"
#include "text/chat/chat_template.h"

namespace graft::data {

// Encodes text that no template wrote. The tokenizer may add its BOS before it, but nothing is added after it.
text::Encoding encode_raw(const text::Tokenizer& tokenizer, std::string_view raw);

// Adds the tokenizer's EOS, trained, unless the example ends in it.
void end_with_eos(Example& example, const text::Tokenizer& tokenizer);

// Returns one sequence, in which only the answer is trained. `prompt` is the encoding of exchange.prompt.
Example encode_exchange(const text::Tokenizer& tokenizer, const text::Encoding& prompt, const text::Exchange& exchange);

// Encodes one template's prompts. No token reaches across a special one, so a prompt keeps the tokens of the one before
// it up to the last special token that they share. A system prompt is then not encoded again for each row, nor a
// chat's start for each answer. For one thread at a time.
class PromptEncoder {
 public:
  // The result is valid until the next call.
  const text::Encoding& encode(const text::Tokenizer& tokenizer, std::string_view prompt);

 private:
  std::string text_;
  text::Encoding encoding_;
};

}  // namespace graft::data
