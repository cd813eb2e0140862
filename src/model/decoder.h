// The one decoder: embeddings, stages, a norm and a head. A schedule runs it.
#pragma once

#include "model/stage.h"

namespace graft::model {

struct Parameter {
  std::string name;  // As it is saved.
  Tensor* tensor;
  bool decays;  // Biases and norm gains don't.
};

struct Decoder {
  Config config;
  Tensor tokens;     // [vocabulary, hidden]
  Tensor positions;  // [max_positions, hidden], without RoPE.
  std::vector<Stage> stages;
  NormLayer final_norm;
  Tensor untied_head;  // Undefined if the head is `tokens`.

  Pass begin(const ops::Backend& backend, const Batch& batch) const;
  Tensor embed(const Pass& pass) const;
  // Both take the last stage's output.
  Tensor summed_loss(const Pass& pass, const Tensor& x) const;
  Tensor logits(const Pass& pass, const Tensor& x) const;

  std::vector<Projection*> projections();
  std::vector<Parameter> base_parameters();
  // Call after the parameters change.
  void refresh(const ops::Backend& backend);
  bool has_dropout() const;
};

}  // namespace graft::model
