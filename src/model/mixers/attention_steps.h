// The steps that ordinary and latent attention have in common. `heads` are always this rank's.
#pragma once

#include "model/layers/mixer.h"

namespace graft::model {

// Reorders the last axis so that the values 2i and 2i + 1, which RoPE rotates together in some families, become i and
// i + size / 2. Queries and keys that are reordered alike have the same dot products.
Tensor pairs_to_halves(const Tensor& x);

// Applies AttentionConfig::query_growth to a matrix that starts with the queries.
Tensor with_grown_queries(const Pass& pass, const AttentionConfig& config, const kernels::Heads& heads,
                          const Tensor& qkv);

ops::Attention describe_attention(const MixerCall& call, const AttentionConfig& config, const kernels::Heads& heads);

// Attention over packed Q, K and V when there is no cache. It does the batch's part of computing a SharedPrefix.
Tensor attend_without_cache(const MixerCall& call, const ops::Attention& attention, Tensor qkv);

}  // namespace graft::model
