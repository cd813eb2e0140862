// Changes to a tokenizer.json that make text with newly added tokens decode to exactly what was encoded.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/node.h"

namespace graft::text {

// Tokenizers like Llama 2's prepend a space to each span of text between added tokens, so with "Zed" added, "Zed, go"
// decodes as "Zed , go". These steps prepend the same spaces in the normaliser instead, except before `words`. The
// words are added as normalised tokens, so they are split out only after the spaces are in place.
struct PrefixSteps {
  Json normalizer;
  Json pre_tokenizer;
  // If the pre-tokenizer used to prepend the space, the other added tokens must be matched before normalising.
  bool was_in_pre_tokenizer = false;
};
// Returns nothing if the tokenizer puts no space after an added token. `root` is the whole tokenizer.json.
std::optional<PrefixSteps> prefix_steps_for(const Node& root, const std::vector<std::string>& words);

// Whether a normaliser step is one that prefix_steps_for made to remove the space before an added word.
bool is_word_prefix_step(const Node& step);

// A ByteLevel decoder reads every token as a spelling of bytes, so the "ä" of an added word becomes one invalid byte.
// The decoder returned here first rewrites each such word in the byte-level alphabet. Returns nothing if the existing
// decoder is already right for `words`.
std::optional<Json> decoder_for(const Node& root, std::vector<std::string> words);

}  // namespace graft::text
