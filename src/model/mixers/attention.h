// Causal self-attention, with grouped key-value heads.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class Attention final : public Mixer {
 public:
  Attention(BlockLoader& block, AttentionConfig config);

  Modules modules() override;
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  bool borrows() const { return config_.sharing == AttentionConfig::Sharing::kBorrows; }
  bool lends() const { return config_.sharing == AttentionConfig::Sharing::kLends; }
  Tensor with_values(const Pass& pass, const kernels::Heads& heads, const Tensor& projected) const;
  Tensor normalize_and_rotate(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const;
  Tensor normalize_heads(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const;
  std::optional<ops::Rotation> plain_rotation(const Pass& pass) const;
  ops::Attention describe(const MixerCall& call, const kernels::Heads& heads) const;
  Tensor project_out(const MixerCall& call, const Tensor& mixed, const Tensor& gates) const;
  Tensor attend(const MixerCall& call, const kernels::Heads& heads, const Tensor& qkv) const;

  AttentionConfig config_;
  Linear qkv_, out_;
  std::optional<NormLayer> query_norm_, key_norm_;
  std::optional<Linear> gate_;
  std::optional<BareParameter> sinks_;
};

}  // namespace graft::model
