// The built-in chat template, for models that have none or whose own can't write the data.
#pragma once

#include <array>
#include <string>

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

inline constexpr std::string_view kChatMlName = "chatml";
inline constexpr std::array<const char*, 2> kChatMlMarkers = {"<|im_start|>", "<|im_end|>"};

// ChatML, with tools, calls and results in Hermes' layout and reasoning in <think>, which vLLM's and llama.cpp's
// parsers read. It never rewrites an earlier turn, so every chat is one sequence. It opens with BOS if the tokenizer
// puts that before plain text.
std::string chatml_template(const Tokenizer& tokenizer);

}  // namespace graft::text
