#include "model/placing.h"

#include "base/arena.h"
#include "formats/safetensors.h"
#include "model/sharding.h"

namespace graft::model {
namespace {

// Moves a decoder and its adapter to the backend's device. Beside 16-bit activations, dense weights take their type
// too, unless they are to train.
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

// A product with few rows reads each output's weights in one stretch.
void store_by_output(Decoder& decoder) {
  for (Projection* projection : decoder.projections()) {
    if (!projection->weight.transposed) continue;
    const Tensor old = projection->weight.values;
    projection->weight = ops::Weight::of(old.t().contiguous());
    formats::release_pages(old);
  }
}

// A step with few rows goes as fast as the weights stream, and a mapped file's small pages slow that down.
void copy_to_huge_pages(Decoder& decoder) {
  std::vector<Projection*> streamed = decoder.projections();
  if (decoder.vocabulary.is_sharded())  // A whole table is in huge pages already.
    streamed.push_back(decoder.config.tied_head ? &decoder.vocabulary.embedding : &decoder.vocabulary.head);
  const auto arena = std::make_shared<Arena>();
  for (Projection* projection : streamed) {
    const Tensor old = projection->weight.values;
    projection->weight.values =
        at::from_blob(arena->allocate(old.nbytes()), old.sizes(), [arena](void*) {}, old.options()).copy_(old);
    formats::release_pages(old);
  }
}

void prepare_frozen_weights(Decoder& decoder, const ops::Backend& backend) {
  for (Projection* projection : frozen_projections(decoder)) {
    const Tensor stored = projection->weight.values;
    projection->weight = backend.prepare(projection->weight, preparing_replaces_values(decoder, *projection));
    formats::release_pages(stored);
  }
}

}  // namespace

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

void make_ready(Decoder& decoder, const ops::Backend& backend, const parallel::Group& group, const WeightUse& use) {
  shard(decoder, group, use.quantized ? &backend : nullptr);
  if (use.decodes) store_by_output(decoder);
  place(decoder, backend, use.all_train);
  if (use.streamed && backend.device().is_cpu()) copy_to_huge_pages(decoder);
  decoder.refresh(backend, group);  // DoRA reads the stored values, which preparing lets go.
  if (use.prepared) prepare_frozen_weights(decoder, backend);
  if (use.all_train || use.read_once) return;
  std::vector<Tensor> frozen;
  for (const Parameter& parameter : decoder.base_parameters()) {
    if (!decoder.overlaid_and_trained.contains(parameter.name)) frozen.push_back(*parameter.tensor);
  }
  formats::read_into_memory(frozen);
}

void make_ready_beside(Decoder& adapted, Decoder& base, const ops::Backend& backend, const parallel::Group& group) {
  shard_beside(adapted, base, group);
  place(adapted, backend, /*weights_train=*/false);
  adapted.refresh(backend, group);
}

}  // namespace graft::model
