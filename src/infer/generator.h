// Generation without a server.
#pragma once

#include "infer/engine.h"
#include "infer/model.h"

namespace graft::infer {

struct Reply {
  std::vector<int32_t> tokens;  // Without the stop token.
  bool stopped = false;         // It ended with a stop token, and not at a limit.
  int32_t stop_token = 0;
  double sampled_logprob = 0;  // The sum of its tokens', with the stop token's.
};

// Any of these may be empty.
struct GenerationHooks {
  std::function<void(int32_t token)> on_token;                     // It sees each token but a stop token.
  std::function<void(size_t index, const Reply& reply)> on_reply;  // Replies finish in any order.
  std::function<bool()> should_stop;                               // It is asked before each step.
};

// Gives the model a cache for a full batch of the longest requests, or as much of that as `cache_bytes` hold.
// `generate` does this itself, so only the other ranks of a tensor-parallel group need to.
Limits reserve_cache(Model& model, const std::vector<Request>& requests, int64_t cache_bytes);

// Answers any number of requests on the caller's thread, with continuous batching: a new one joins the batch as soon as
// another finishes. The cache takes at most `cache_bytes`, unless the longest request needs more.
std::vector<Reply> generate(Model& model, std::vector<Request> requests, int64_t cache_bytes,
                            const GenerationHooks& hooks = {});

}  // namespace graft::infer
