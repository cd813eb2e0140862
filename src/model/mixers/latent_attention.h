// DeepSeek's multi-head latent attention. A token's keys and values all come from one short vector, its latent c:
//   (c, rotary key) = down(x)        (plain key, value) of each head = up(norm(c))
// A head's key is its plain key and the rotary key, which all the heads share. The queries may have a latent too.
//
// Training expands the latents, and runs ordinary attention. Decoding caches only norm(c) and the rotary key, and moves
// `up` to the other side of the products: it multiplies the queries by its key part, attends to the latents as one head
// that is its own value, and multiplies the result by its value part.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class LatentAttention final : public Mixer {
 public:
  LatentAttention(BlockLoader& block, AttentionConfig config, LatentAttentionConfig latent);

  Modules modules() override;
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  struct QueryLatent {
    Linear down;
    NormLayer norm;
  };
  // The queries are [tokens, heads, size], and the others [tokens, size]. RoPE has not been applied.
  struct Inputs {
    Tensor plain_queries, rotary_queries, rotary_key;
    ops::Activation latent;
  };

  int64_t ranks() const { return up_.parts[0].partition.ranks; }
  // The attention kernels take keys and values of one size, so the shorter are padded with zeros.
  int64_t padded_size() const { return std::max(config_.heads.size, latent_.value_size); }
  Inputs project(const MixerCall& call, const ops::Activation& x) const;
  Tensor attend_expanded(const MixerCall& call, const Inputs& inputs) const;
  Tensor attend_to_latents(const MixerCall& call, const Inputs& inputs) const;

  AttentionConfig config_;
  LatentAttentionConfig latent_;
  std::optional<QueryLatent> query_latent_;
  Linear query_, down_;
  NormLayer norm_;
  Linear up_, out_;
};

}  // namespace graft::model
