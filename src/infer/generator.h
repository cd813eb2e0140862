#pragma once

#include "model/schedule.h"

namespace graft::infer {

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 0;  // Fewer if the model's positions run out.
  double temperature = 0;  // 0 is greedy.
  uint64_t seed = 0;
  // Called with the reply so far, each time it grows. May be empty.
  std::function<void(const std::vector<int32_t>&)> on_token;
};

struct Reply {
  std::vector<int32_t> tokens;  // Without the stop token.
  bool stopped = false;         // By a stop token, not by a limit.
};

// Answers the requests together, a token each at a time, over a cache of their keys and values.
std::vector<Reply> generate(const model::Schedule& schedule, std::span<const Request> requests,
                            std::span<const int32_t> stop_tokens);

}  // namespace graft::infer
