#include "export/replica.h"

#include "model/adapter_loading.h"
#include "model/loading.h"
#include "model/new_tokens.h"

namespace graft::exporting {
namespace {

// Returns the base without the adapter. It shares the source's projections, so a quantised base is neither quantised
// nor held twice.
model::Decoder base_of(const Source& source) {
  model::Decoder base = model::load_decoder(source.base_folder);
  model::Decoder tuned = source.decoder;
  const std::vector<model::Projection*> shared = tuned.projections();
  for (size_t index = 0; model::Projection* projection : base.projections()) {
    if (!tuned.overlaid.contains(projection->name + ".weight")) projection->weight = shared[index]->weight;
    ++index;
  }
  return base;
}

}  // namespace

Replica untuned_replica(const Source& source) {
  model::Decoder base = base_of(source);
  if (const int64_t vocabulary = source.decoder.config.vocabulary; vocabulary > base.config.vocabulary) {
    formats::LoraConfig frozen_tables;
    model::add_tokens(base, {.first_new = base.config.vocabulary, .vocabulary = vocabulary}, &frozen_tables);
  }
  return {std::move(base)};
}

Replica adapted_replica(const Source& source, const formats::PeftAdapter& adapter) {
  model::Decoder decoder = base_of(source);
  model::load_adapter(decoder, adapter);
  decoder.refresh(ops::Backend());
  return {std::move(decoder)};
}

Replica merged_replica(const model::MergedModel& merged) {
  const TemporaryFolder folder;
  write_json(folder.path() / "config.json", merged.config_json);
  Replica replica{model::blank_decoder(folder.path())};
  std::map<std::string, std::function<Tensor()>> computes;
  for (const model::MergedTensor& tensor : merged.tensors) computes[tensor.name] = tensor.compute;
  for (const model::Projection* projection : replica.decoder.projections())
    replica.deferred[projection->weight.values.const_data_ptr()] = computes.at(projection->name + ".weight");
  for (const model::Parameter& parameter : replica.decoder.base_parameters()) {
    if (!replica.deferred.contains(parameter.tensor->const_data_ptr()))
      *parameter.tensor = computes.at(parameter.name)();
  }
  return replica;
}

}  // namespace graft::exporting
