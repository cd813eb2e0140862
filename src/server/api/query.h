// Parses and validates a completion or chat request, and turns it into requests for the engine.
#pragma once

#include "server/models.h"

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

  bool stream = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
  bool names_tokens_by_id = false;

  // Whether the reply lists its tokens as well as its text.
  bool reports_tokens() const { return returns_token_ids || requests.at(0).logprobs.has_value(); }
};

using FindModel = std::function<ServedModel(const std::string& name)>;  // An empty name means the default model.

// Throws an ApiError or an InputError.
Query read_query(Route route, std::string_view text, const FindModel& find_model, const infer::Limits& limits);

}  // namespace graft::server
