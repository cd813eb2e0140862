#include "model/placing.h"

#include "formats/safetensors.h"

namespace graft::model {

void place(Decoder& decoder, const ops::Backend& backend, bool weights_train) {
  const auto type = backend.activations().dtype().toScalarType();
  if (backend.device().is_cpu() && type == at::kFloat) return;
  const auto move = [&](Tensor& tensor, std::optional<at::ScalarType> as = {}) {
    if (!tensor.defined()) return;
    const Tensor old = std::exchange(tensor, tensor.to(backend.device(), as.value_or(tensor.scalar_type())));
    formats::release_pages(old);
  };
  const auto move_adapter = [&](std::optional<LowRank>& adapter) {
    if (!adapter) return;
    for (Tensor* tensor :
         {&adapter->a, &adapter->b, &adapter->magnitude, &adapter->row_lengths, &adapter->base_squares, &adapter->bias})
      move(*tensor);
  };
  for (const Parameter& parameter : decoder.base_parameters()) {
    const bool frozen = !weights_train && !decoder.overlaid_and_trained.contains(parameter.name);
    const bool narrows = frozen && type != at::kFloat && parameter.decays && parameter.tensor->is_floating_point();
    move(*parameter.tensor, narrows ? std::optional(type) : std::nullopt);
  }
  Vocabulary& vocabulary = decoder.vocabulary;
  if (decoder.config.tied_head) vocabulary.head.weight = vocabulary.head_in_use(decoder.config).weight;
  for (const auto& projections : {decoder.tables(), decoder.projections()}) {
    for (Projection* projection : projections) {
      move(projection->weight.scales);
      move_adapter(projection->adapter);
    }
  }
  for (TokenRows* rows : {&vocabulary.embedding_rows, &vocabulary.head_rows}) {
    move(rows->ids);
    move(rows->values);
  }
  for (Stage& stage : decoder.stages) {
    move_adapter(stage.experts.in_adapter);
    move_adapter(stage.experts.out_adapter);
  }
}

std::vector<Projection*> frozen_projections(Decoder& decoder) {
  const auto trains = [&](const Projection& each) {
    return decoder.overlaid_and_trained.contains(each.name + ".weight");
  };
  std::vector<Projection*> frozen = decoder.projections();
  Vocabulary& vocabulary = decoder.vocabulary;
  if (!decoder.config.tied_head || !trains(vocabulary.embedding)) frozen.push_back(&vocabulary.head);
  std::erase_if(frozen, [&](const Projection* each) { return trains(*each); });
  return frozen;
}

bool preparing_replaces_values(const Decoder& decoder, const Projection& projection) {
  return &projection != &decoder.vocabulary.head;
}

void prepare_frozen_weights(Decoder& decoder, const ops::Backend& backend) {
  for (Projection* projection : frozen_projections(decoder)) {
    const Tensor stored = projection->weight.values;
    projection->weight = backend.prepare(projection->weight, preparing_replaces_values(decoder, *projection));
    formats::release_pages(stored);
  }
}

}  // namespace graft::model
