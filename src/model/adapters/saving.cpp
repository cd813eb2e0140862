#include "model/adapters/saving.h"

#include <set>

#include "model/adapters/sites.h"
#include "model/sharded/fully_sharded.h"

namespace graft::model {
namespace {

using formats::PeftNames;

// The name under which PEFT saves a base parameter that an adapter replaces. `adapted` are the modules with an update.
std::string saved_name(const Decoder& decoder, const Adapter& adapter, const std::string& parameter,
                       const std::set<std::string>& adapted) {
  const ModuleNames& stored = decoder.config.names;
  const std::string name = parameter.substr(0, parameter.rfind('.'));
  const std::string module = stored.loaded_name(name);
  const PeftNames names(module);
  if (parameter.ends_with(".bias")) return adapted.contains(module) ? names.adapted_bias : names.bias;
  if ((name == stored.tokens && adapter.embedding_rows.defined()) ||
      (name == stored.head && adapter.head_rows.defined()))
    return names.token_table;
  return adapted.contains(module) ? names.adapted_weight : names.weight;
}

std::vector<Parameter> named_parameters(const Decoder& decoder, Adapter& adapter, bool with_frozen) {
  std::vector<Parameter> all;
  const auto add = [&](const std::string& name, Tensor& tensor, bool decays, const Split& split = {},
                       int64_t block = -1) {
    if (tensor.defined()) all.push_back({name, &tensor, decays, split, block});
  };
  std::set<std::string> adapted;
  const std::vector<Site> sites = sites_of(decoder, adapter);
  const auto for_each_update = [&](const std::function<void(const Site&, LowRank&, const PeftNames&)>& visit) {
    for (size_t i = 0; i < sites.size(); ++i) {
      if (!adapter.low_ranks.contains(sites[i].key)) continue;
      const std::string& module = *adapted.insert(module_of(sites, i, adapter)).first;
      visit(sites[i], adapter.low_ranks.at(sites[i].key), PeftNames(module, sites[i].kind == Site::Kind::kEmbedding));
    }
  };
  // Every A comes first. Those of one input are then neighbours in the optimiser's buffer, and share one product.
  for_each_update([&](const Site& site, LowRank& low_rank, const PeftNames& names) {
    add(names.a, low_rank.a, true, site.partition.of_a(), site.block);
  });
  for_each_update([&](const Site& site, LowRank& low_rank, const PeftNames& names) {
    add(names.b, low_rank.b, true, site.partition.of_b(), site.block);
    add(names.lora_bias, low_rank.bias, false, site.partition.of_vector(), site.block);
    // A magnitude is neither a bias nor a norm's gain, so transformers' Trainer decays it too.
    add(names.magnitude, low_rank.magnitude, true, site.partition.of_vector(), site.block);
  });
  const ModuleNames& names = decoder.config.names;
  add(PeftNames(names.loaded_name(names.tokens)).token_rows, adapter.embedding_rows.values, true);
  add(PeftNames(names.loaded_name(names.head)).token_rows, adapter.head_rows.values, true);
  for (const auto& [name, tensor, decays, split, block, is_mapped] : decoder.parameters(adapter)) {
    if (with_frozen ? adapter.saves(name) : adapter.trains(name))
      add(saved_name(decoder, adapter, name, adapted), adapter.replacements.at(name).value, decays, split, block);
  }
  return all;
}

}  // namespace

std::vector<Parameter> trained_parameters(const Decoder& decoder, Adapter& adapter) {
  return named_parameters(decoder, adapter, /*with_frozen=*/false);
}

formats::NamedTensors adapter_tensors(const Decoder& decoder, const Adapter& adapter, const parallel::Group& group) {
  Adapter view = gathered(decoder.fully_sharded.get(), adapter);
  formats::NamedTensors tensors;
  for (const Parameter& parameter : named_parameters(decoder, view, /*with_frozen=*/true))
    tensors[parameter.name] = parameter.split.gather(*parameter.tensor, group);
  // PEFT reads a saved table under both of its names, even while they are tied.
  const ModuleNames& names = decoder.config.names;
  if (decoder.vocabulary.is_tied(adapter) && adapter.trains(names.tokens + ".weight")) {
    tensors[PeftNames(names.loaded_name(names.head)).weight] =
        tensors.at(PeftNames(names.loaded_name(names.tokens)).weight);
  }
  return tensors;
}

}  // namespace graft::model
