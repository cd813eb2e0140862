#pragma once

#include "infer/request.h"

namespace graft::server {

// What a request gets for a parameter that it leaves out. Without a model's own values, these are OpenAI's.
struct SamplingDefaults {
  infer::Sampling sampling{.temperature = 1};
  std::optional<int64_t> max_tokens;

  // Takes the values that the folder's generation_config.json gives, if it has that file: the six that vLLM takes.
  void update_from(const fs::path& folder);
};

}  // namespace graft::server
