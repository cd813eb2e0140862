#include "export/replica.h"

#include "model/adapters/dora.h"
#include "model/adapters/loading.h"
#include "model/adapters/new_tokens.h"
#include "model/weights/loading.h"

namespace graft::exporting {

Replica untuned_replica(const Source& source) {
  Replica replica{source.decoder};
  if (source.adapter.new_tokens > 0) {
    formats::LoraConfig frozen_tables;
    const model::NewTokens tokens{.first_new = source.decoder.config.vocabulary,
                                  .vocabulary = source.decoder.vocabulary_size(source.adapter)};
    model::add_tokens(replica.adapter, replica.decoder, tokens, frozen_tables);
  }
  return replica;
}

Replica adapted_replica(const Source& source, const formats::PeftAdapter& adapter) {
  Replica replica{source.decoder, model::load_adapter(source.decoder, adapter)};
  model::refresh_dora(replica.adapter, replica.decoder, ops::Backend());
  return replica;
}

Replica merged_replica(const model::MergedModel& merged) {
  Replica replica{model::load_decoder(model::blank_model(merged.config))};
  std::map<std::string, std::function<Tensor()>> computes;
  for (const model::MergedTensor& tensor : merged.tensors) computes[tensor.name] = tensor.compute;
  for (const model::Projection* projection : replica.decoder.projections())
    replica.deferred[projection->weight.values.const_data_ptr()] = computes.at(projection->name + ".weight");
  for (const model::Parameter& parameter : replica.decoder.parameters()) {
    if (!replica.deferred.contains(parameter.tensor->const_data_ptr()))
      *parameter.tensor = computes.at(parameter.name)();
  }
  for (const auto& [name, constant] : replica.decoder.carried) constant.copy_(merged.carried.at(name));
  return replica;
}

}  // namespace graft::exporting
