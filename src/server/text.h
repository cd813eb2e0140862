// What the server needs to read prompts and replies for the base model or for an adapter.
#pragma once

#include "data/text_format.h"
#include "server/api/sampling_defaults.h"
#include "text/grammar/reply_rules.h"

namespace graft::server {

struct Text {
  struct Rules {
    text::ReplyRules completion, chat, chat_with_tools;
  };

  Text(std::optional<data::TextFormat> its_format, std::vector<int32_t> its_stops);

  // These two are empty without a tokenizer. Prompts must then be token ids.
  std::optional<data::TextFormat> format;
  std::optional<Rules> rules;
  std::vector<int32_t> stops;
  SamplingDefaults defaults;
};

}  // namespace graft::server
