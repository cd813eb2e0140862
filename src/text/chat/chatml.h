// The built-in chat template, for models that have none or whose own can't write the data.
#pragma once

#include <array>
#include <string>

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

inline constexpr std::string_view kChatMlName = "chatml";
inline constexpr std::array<const char*, 2> kChatMlMarkers = {"<|im_start|>", "<|im_end|>"};

// Returns ChatML's source. Tools, calls and results are in Hermes' layout and reasoning is in <think>, both of which
// vLLM and llama.cpp parse. It never rewrites an earlier turn, so every chat trains as one sequence. It starts with BOS
// if the tokenizer puts that before plain text.
std::string chatml_template(const Tokenizer& tokenizer);

}  // namespace graft::text
