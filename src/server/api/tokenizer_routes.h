// vLLM's routes to a model's tokenizer. Each function returns the body of the response.
#pragma once

#include "server/api/query.h"

namespace graft::server {

Json tokenize(std::string_view request, const FindModel& find_model, const infer::Limits& limits);
Json detokenize(std::string_view request, const FindModel& find_model);
Json tokenizer_info(const ServedModel& model, const infer::Limits& limits);

}  // namespace graft::server
