// The changes to a tokenizer.json with which text that holds newly added tokens decodes to what was encoded.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/node.h"

namespace graft::text {

// Llama 2's tokenizer and its like put a space before each stretch of text between added tokens, so that "Zed, go"
// comes back as "Zed , go". These steps put the same spaces everywhere else, but do it in the normaliser, and put none
// before `words`. Added as normalised tokens, the words are then found once the spaces are in place.
struct PrefixSteps {
  Json normalizer;
  Json pre_tokenizer;
  bool was_in_pre_tokenizer = false;  // If so, the tokenizer's other added tokens must be found before normalising.
};
// Nothing if the tokenizer puts no space after an added token. `root` is the whole tokenizer.json.
std::optional<PrefixSteps> prefix_steps_for(const Node& root, const std::vector<std::string>& words);

// Whether a step of a normaliser is the one of those that takes the space off the start of a word.
bool is_word_prefix_step(const Node& step);

// A ByteLevel decoder reads every token as a spelling of bytes, so the "ä" of an added word becomes one invalid byte.
// This decoder first respells each such word. Nothing if the decoder is right for `words` as it is.
std::optional<Json> decoder_for(const Node& root, std::vector<std::string> words);

}  // namespace graft::text
