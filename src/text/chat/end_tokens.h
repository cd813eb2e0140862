// Infers which tokens end an assistant's turn, from what a template writes after sample answers.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "text/chat/sample_chats.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

struct EndTokens {
  std::optional<int32_t> of_answer;
  std::optional<int32_t> of_calls;  // Set only if tool calls end in a different token than answers do.
};

// `model_stops` are the stop tokens that the model's files name.
EndTokens find_end_tokens(const SampleRenderer& samples, const Tokenizer& tokenizer,
                          const std::vector<int32_t>& model_stops);

}  // namespace graft::text
