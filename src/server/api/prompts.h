// Reads the prompts of a request: text, token ids, or a chat.
#pragma once

#include "server/api/body.h"
#include "server/models.h"

namespace graft::server {

using Tokens = std::vector<int32_t>;

struct Prompt {
  Tokens tokens;
  // These are filled only for `echo`: the prompt's text, and how many of its characters come before each token.
  std::string text;
  std::vector<int64_t> offsets;
};

// Throws an ApiError for the parameter `param` if the model has no tokenizer.
const data::TextFormat& format_for(const ServedModel& model, const char* param);

Tokens read_tokens(const Json& list, Body& body, const std::string& key, const ServedModel& model);

// Reads one of the prompts of /v1/completions.
Prompt read_prompt(const Json& prompt, Body& body, const ServedModel& model, int64_t context, bool echoes);

// Reads `messages` and all else that goes into the chat template.
text::Chat read_chat(Body& body, const ServedModel& model);
// Chats are rendered by the same code as training data, so that an adapter is prompted exactly as it was trained.
Tokens encode_chat(text::Chat chat, const ServedModel& model, int64_t context);

int64_t count_characters(std::string_view text);

}  // namespace graft::server
