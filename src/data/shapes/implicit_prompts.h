// Finds the prompt of a preference pair whose two texts each hold the prompt and an answer.
#pragma once

#include "base/json.h"

namespace graft::data {

// Returns the turns of a text in HH-RLHF's form, "\n\nHuman: ...\n\nAssistant: ...". It is empty for any other text.
Json transcript_turns(std::string_view text);

// Returns the length of the start that both texts share, cut back so that it splits no word or character and leaves
// each an answer. A space before the answers is theirs. In a transcript, it ends at the last shared "Assistant:".
size_t shared_prompt_length(std::string_view chosen, std::string_view rejected);

}  // namespace graft::data
