// The sampling parameters that a request gets when it leaves them out.
#pragma once

#include "infer/request.h"

namespace graft::server {

// The initial values are OpenAI's, and a model's own files may override them.
struct SamplingDefaults {
  infer::Sampling sampling{.temperature = 1};
  std::optional<int64_t> max_tokens;

  // Reads the folder's generation_config.json, if it has one. It takes the same six values that vLLM does.
  void update_from(const fs::path& folder);
};

}  // namespace graft::server
