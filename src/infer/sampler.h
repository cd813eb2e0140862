#pragma once

#include "infer/request.h"
#include "ops/tensor.h"

namespace graft::infer {

// Chooses what follows `tokens`, the prompt and the reply so far. The draw depends only on the seed and on the token's
// place in the reply. `logits` is f32 [vocabulary] on the host, and is overwritten. The result's `finish` isn't set.
// `mask` may be null. Otherwise the token is one that it allows, and it is advanced past that token.
Token sample(const Tensor& logits, const Request& request, std::span<const int32_t> tokens, TokenMask* mask);

// Returns the log-probability of a given token, and those of the `likeliest` tokens.
Token score(const Tensor& logits, int32_t id, int64_t likeliest);

}  // namespace graft::infer
