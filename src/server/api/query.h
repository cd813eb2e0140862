// Parses and validates a completion or chat request, and turns it into requests for the engine.
#pragma once

#include "server/api/constraints.h"
#include "server/api/prompts.h"

namespace graft::server {

enum class Route { kCompletions, kChat };

struct Query {
  Route route = Route::kCompletions;
  ServedModel model;
  std::vector<infer::Request> requests;  // One for each choice: `n` for each prompt, in order.
  size_t n = 1;

  std::vector<std::string> stop_strings;
  std::vector<int32_t> stop_token_ids;  // Only those that the client gave, not the model's own.
  bool keeps_stop = false;
  bool skips_special_tokens = true;

  // With `echo`, this has each prompt. Its reply is then dropped if max_tokens is 0.
  std::vector<Prompt> echoes;
  bool drops_reply = false;

  const text::ReplyRules* rules = nullptr;  // It belongs to `model`, and is null if that has no tokenizer.
  Constraints constraints;
  Json tools;  // It is null unless calls are to be looked for.
  bool includes_reasoning = true;

  bool stream = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
  bool names_tokens_by_id = false;

  // Whether the reply lists its tokens as well as its text.
  bool reports_tokens() const { return returns_token_ids || requests.at(0).logprobs.has_value(); }
};

using FindModel = std::function<ServedModel(const std::string& name)>;  // An empty name means the default model.

ServedModel read_model(Body& body, const FindModel& find_model);

// These throw an ApiError or an InputError. A query whose constraints need a grammar must go through both.
Query read_query(Route route, std::string_view text, const FindModel& find_model, const infer::Limits& limits);
void compile_constraints(Query& query);

}  // namespace graft::server
