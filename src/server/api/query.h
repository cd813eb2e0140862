// A request for completions, read and checked.
#pragma once

#include "server/models.h"

namespace graft::server {

enum class Route { kCompletions, kChat };

struct Query {
  Route route = Route::kCompletions;
  ServedModel model;
  std::vector<infer::Request> requests;  // One for each choice: `n` for the first prompt, then for the next.
  size_t n = 1;

  std::vector<std::string> stop_strings;
  std::vector<int32_t> stop_token_ids;  // The client's, without the model's.
  bool keeps_stop = false;
  bool skips_special_tokens = true;

  bool stream = false;
  bool streams_usage = false;
  bool returns_token_ids = false;
  bool names_tokens_by_id = false;

  // Whether the reply lists its tokens, beside its text.
  bool reports_tokens() const { return returns_token_ids || requests.at(0).logprobs.has_value(); }
};

using FindModel = std::function<ServedModel(const std::string& name)>;  // The empty name is the default model's.

// Throws an ApiError or an InputError.
Query read_query(Route route, std::string_view text, const FindModel& find_model, const infer::Limits& limits);

}  // namespace graft::server
