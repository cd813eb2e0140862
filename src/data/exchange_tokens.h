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

// A sequence for each of a chat's exchanges.
std::vector<Example> encode_exchanges(const text::Tokenizer& tokenizer, const std::vector<text::Exchange>& exchanges);

}  // namespace graft::data
