// Gemma 4's per-layer inputs, which give each block a small embedding of its own for each token.
//
// With P values for a block, a hidden size of H, and e the token's ordinary embedding, the blocks' inputs are the
// slices of
//   p = (sqrt(P) table[token] + norm(projection(e) / sqrt(H))) / sqrt(2).
// A block's last stage is then out(f(gate(x)) * p).
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

// Computes p for all the blocks, and lends it. It must be the decoder's first stage, and have no norm.
class PerLayerEmbedding final : public Mixer {
 public:
  PerLayerEmbedding(BlockLoader& body, const PerLayerInputConfig& config);

  Modules modules() override { return {{&norm_}, {&projection_}, {&table_}}; }
  MixerTraits traits() const override { return {.mixes_tokens = false, .has_output = false}; }
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;

 private:
  int64_t width_;
  BareParameter table_;
  Linear projection_;
  NormLayer norm_;
};

class PerLayerGate final : public Mixer {
 public:
  PerLayerGate(BlockLoader& block, const PerLayerInputConfig& config);

  Modules modules() override { return {.linears = {&gate_, &out_}}; }
  MixerTraits traits() const override { return {.mixes_tokens = false}; }
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  ops::Range slice_;  // This block's columns of p.
  Linear gate_, out_;
};

}  // namespace graft::model
