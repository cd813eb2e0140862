// Generation without a server.
#pragma once

#include "infer/model.h"

namespace graft::infer {

struct Reply {
  std::vector<int32_t> tokens;  // Without the stop token.
  bool stopped = false;         // It ended with a stop token, and not at a limit.
};

// Any of these may be empty.
struct GenerationHooks {
  std::function<void(int32_t token)> on_token;                     // It sees each token but a stop token.
  std::function<void(size_t index, const Reply& reply)> on_reply;  // Replies finish in any order.
  std::function<bool()> should_stop;                               // It is asked before each step.
};

// Answers any number of requests on the caller's thread, with continuous batching: a new one joins the batch as soon as
// another finishes. The cache takes at most `cache_bytes`, unless the longest request needs more.
std::vector<Reply> generate(Model& model, std::vector<Request> requests, int64_t cache_bytes,
                            const GenerationHooks& hooks = {});

}  // namespace graft::infer
