// Generation without a server.
#pragma once

#include "infer/model.h"

namespace graft::infer {

struct Reply {
  std::vector<int32_t> tokens;  // Without the stop token.
  bool stopped = false;         // It ended with a stop token, and not at a limit.
};

// Answers a list of requests together, on the caller's thread. `on_token` sees each token but a stop token.
std::vector<Reply> generate(Model& model, std::vector<Request> requests,
                            const std::function<void(int32_t)>& on_token = {});

}  // namespace graft::infer
