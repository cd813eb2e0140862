#include "model/decoder.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/pow.h>

#include <numbers>

namespace graft::model {
namespace {

// In single precision, as transformers has them: at position 8,000 a rounding in a frequency is a visible turn.
Tensor rope_frequencies(const Rope& rope, int64_t head_size) {
  Tensor frequencies = at::pow(rope.base, at::arange(0, head_size, 2, at::kFloat) / head_size).reciprocal();
  if (!rope.llama3) return frequencies;
  const auto [factor, low, high, original_positions] = *rope.llama3;
  const Tensor wavelengths = 2 * std::numbers::pi / frequencies;
  const Tensor kept = ((original_positions / wavelengths - low) / (high - low)).clamp(0, 1);
  return (1 - kept) * frequencies / factor + kept * frequencies;
}

ops::Weight head_of(const Decoder& decoder) {
  return ops::Weight::of(decoder.untied_head.defined() ? decoder.untied_head : decoder.tokens);
}

}  // namespace

Pass Decoder::begin(const ops::Backend& backend, const Batch& batch) const {
  if (!config.rope) return {config, backend, batch};
  const Tensor angles = batch.positions.to(at::kFloat).outer(rope_frequencies(*config.rope, config.heads.size));
  return {config, backend, batch, at::cat({angles.cos(), angles.sin()}, 1)};
}

Tensor Decoder::embed(const Pass& pass) const {
  Tensor x = at::embedding(tokens, pass.batch.ids).to(at::kFloat);
  if (positions.defined()) x = x + at::embedding(positions, pass.batch.positions).to(at::kFloat);
  return pass.backend.dropout(x, dropout_at(config.names.tokens, config.dropout.embedding, pass.batch.noise)).value;
}

Tensor Decoder::summed_loss(const Pass& pass, const Tensor& x) const {
  return pass.backend.head_loss(pass.backend.norm(x, final_norm.norm).value, head_of(*this), pass.batch.labels);
}

Tensor Decoder::logits(const Pass& pass, const Tensor& x) const {
  return pass.backend.linear(pass.backend.norm(x, final_norm.norm), {{head_of(*this)}});
}

std::vector<Projection*> Decoder::projections() {
  std::vector<Projection*> all;
  for (Stage& stage : stages) {
    for (Linear* linear : {&stage.in, &stage.out}) {
      for (Projection& part : linear->parts) all.push_back(&part);
    }
  }
  return all;
}

std::vector<Parameter> Decoder::base_parameters() {
  std::vector<Parameter> all;
  const auto add = [&](const std::string& module, Tensor& weight, Tensor* bias, bool decays) {
    if (weight.defined()) all.push_back({module + ".weight", &weight, decays});
    if (bias != nullptr && bias->defined()) all.push_back({module + ".bias", bias, false});
  };
  add(config.names.tokens, tokens, nullptr, true);
  add(config.names.positions, positions, nullptr, true);
  add(config.names.head, untied_head, nullptr, true);
  add(final_norm.name, final_norm.norm.gain, &final_norm.norm.bias, false);
  for (Stage& stage : stages) add(stage.norm.name, stage.norm.norm.gain, &stage.norm.norm.bias, false);
  for (Projection* projection : projections())
    add(projection->name, projection->weight.values, &projection->bias, true);
  return all;
}

void Decoder::refresh(const ops::Backend& backend) {
  for (Projection* projection : projections()) projection->refresh(backend);
}

bool Decoder::has_dropout() const {
  const auto drops = [](const Projection& part) { return part.adapter && part.adapter->dropout > 0; };
  return config.dropout.embedding > 0 || config.dropout.hidden > 0 || config.dropout.attention > 0 ||
         std::ranges::any_of(stages, [&](const Stage& stage) {
           return std::ranges::any_of(stage.in.parts, drops) || std::ranges::any_of(stage.out.parts, drops);
         });
}

}  // namespace graft::model
