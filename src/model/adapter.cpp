#include "model/adapter.h"

#include "base/random.h"
#include "model/adapter_loading.h"
#include "model/initialization.h"
#include "model/sites.h"

namespace graft::model {
namespace {

using formats::LoraConfig;
using formats::PeftNames;

LowRank fresh_adapter(const Site& site, const LoraConfig& config, uint64_t key) {
  const int64_t rank = config.rank_of(site.path) * site.copies;
  LowRank adapter{.scale = config.scale_of(site.path), .dropout = config.dropout, .dora = config.dora};
  if (site.kind == Site::Kind::kEmbedding) {
    adapter.a = at::zeros({rank, site.in}, at::kFloat);
    adapter.b = normal_matrix(site.out, rank, key);
  } else {
    adapter.a = uniform_matrix(rank, site.in, key).mul_(2).sub_(1).div_(std::sqrt(static_cast<double>(site.in)));
    adapter.b = at::zeros({site.out, rank}, at::kFloat);
  }
  if (config.lora_bias) adapter.bias = at::zeros({site.out}, at::kFloat);
  return adapter;
}

void check_patterns(const std::vector<formats::ModuleValue>& entries, const std::vector<Site>& sites,
                    const char* flag) {
  for (const formats::ModuleValue& entry : entries) {
    if (std::ranges::none_of(sites, [&](const Site& site) { return entry.pattern.matches(site.path); }))
      throw InputError("{}: '{}' matches none of the adapted modules, such as {}", flag, entry.key, sites[0].path);
  }
}

void check_saved_modules(Decoder& decoder, const LoraConfig& config) {
  std::vector<std::string> modules = {decoder.config.names.head};
  for (const Parameter& parameter : decoder.base_parameters())
    modules.push_back(loaded_name(parameter.name.substr(0, parameter.name.rfind('.'))));
  for (const std::string& ending : config.modules_to_save) {
    const LoraConfig alone{.modules_to_save = {ending}};
    if (std::ranges::none_of(modules, [&](const std::string& module) { return alone.saves(module); }))
      throw InputError("--modules-to-save: '{}' matches no module of this model", ending);
  }
  const std::string& bias = config.bias;
  if (bias != "none" && std::ranges::none_of(decoder.overlaid_and_trained,
                                             [](const std::string& name) { return name.ends_with(".bias"); })) {
    throw InputError("--train-bias {}: there is no such bias in this model; --lora-bias adds biases", bias);
  }
}

// A run must not train what PEFT couldn't load afterwards.
void check_peft_can_load(Decoder& decoder, const LoraConfig& config) {
  if (config.lora_bias && config.dora) throw InputError("--lora-bias: PEFT doesn't have it with DoRA");
  for (const Site& site : sites_of(decoder)) {
    if (site.copies > 1 && config.saves(site.path))
      throw InputError("--modules-to-save: the experts train whole only with --method full");
    if (!*site.adapter) continue;
    if (site.is_parameter() && (config.dora || config.lora_bias || config.dropout > 0)) {
      throw InputError(
          "PEFT has no DoRA, --lora-bias or --lora-dropout on a router or experts; leave those modules out, with "
          "--lora-targets q_proj,k_proj,v_proj,o_proj");
    }
    if (site.kind == Site::Kind::kEmbedding && config.lora_bias)
      throw InputError("--lora-bias: PEFT doesn't have it on an embedding; leave {} out of the targets", site.path);
    if (site.block < 0 && config.ensure_weight_tying && decoder.config.tied_head)
      throw InputError("ensure_weight_tying can't be trained with LoRA on {}, only with modules_to_save", site.path);
  }
}

}  // namespace

LoraConfig start_adapter(Decoder& decoder, LoraConfig config, uint64_t seed, std::span<const int64_t> blocks) {
  const ModuleNames& names = decoder.config.names;
  if (decoder.config.tied_head && (config.saves(names.tokens) || config.saves(names.head))) {
    decoder.config.tied_head = config.ensure_weight_tying;
    for (const std::string& name : {names.tokens, names.head}) {
      if (config.ensure_weight_tying && !config.saves(name)) config.modules_to_save.push_back(name);
    }
  }
  const std::vector<Site> sites = choose_sites(decoder, config, blocks);
  check_patterns(config.rank_pattern, sites, "--rank-pattern");
  check_patterns(config.alpha_pattern, sites, "--alpha-pattern");
  if (std::ranges::any_of(sites, [](const Site& site) { return site.kind == Site::Kind::kExpertsIn; })) {
    // One adapter stands for those of gate and up, so PEFT doubles it.
    config.rank_pattern.emplace_back(".*\\.gate_up_proj", static_cast<double>(2 * config.rank), "rank_pattern");
    config.alpha_pattern.emplace_back(".*\\.gate_up_proj", 2 * config.alpha, "alpha_pattern");
  }
  for (const Site& site : sites) *site.adapter = fresh_adapter(site, config, derive(seed, site.path));
  mark_trained_overlays(decoder, config);
  check_saved_modules(decoder, config);
  check_peft_can_load(decoder, config);
  name_adapted_sites(decoder, config);
  return config;
}

LoraConfig continue_adapter(Decoder& decoder, formats::PeftAdapter adapter, float dropout) {
  LoraConfig& config = adapter.config;
  config.dropout = dropout;
  load_adapter(decoder, adapter);
  const auto by_expert = [](const Projection* each) {
    return each->adapter && each->name.find(".experts.") != std::string::npos;
  };
  if (adapter.new_input_rows.defined() || adapter.new_output_rows.defined())
    throw InputError("{}: is laid out for vLLM 0.11; continue from the adapter that it was made from", adapter.place);
  if (std::ranges::any_of(decoder.projections(), by_expert))
    throw InputError("{}: has an adapter for each expert; load and save it with today's PEFT first", adapter.place);
  check_peft_can_load(decoder, config);
  name_adapted_sites(decoder, config);
  return config;
}

namespace {

// The name under which an adapter saves a base parameter.
std::string overlay_name(Decoder& decoder, const std::string& name, const std::set<std::string>& adapted) {
  const std::string module = loaded_name(name.substr(0, name.rfind('.')));
  const PeftNames names(module);
  if (name.ends_with(".bias")) return adapted.contains(module) ? names.adapted_bias : names.bias;
  const Vocabulary& vocabulary = decoder.vocabulary;
  if ((module == vocabulary.embedding.name && vocabulary.embedding_rows.defined()) ||
      (module == vocabulary.head.name && vocabulary.head_rows.defined()))
    return names.token_table;
  return adapted.contains(module) ? names.adapted_weight : names.weight;
}

std::vector<Parameter> with_overlays(Decoder& decoder, const std::set<std::string>& overlays) {
  std::vector<Parameter> all;
  const auto add = [&](const std::string& name, Tensor& tensor, bool decays, const Split& split = {},
                       int64_t block = -1) {
    if (tensor.defined()) all.push_back({name, &tensor, decays, split, block});
  };
  std::set<std::string> adapted;
  const std::vector<Site> sites = sites_of(decoder);
  for (size_t i = 0; i < sites.size(); ++i) {
    std::optional<LowRank>& adapter = *sites[i].adapter;
    if (!adapter) continue;
    const PeftNames names(*adapted.insert(module_of(sites, i)).first, sites[i].kind == Site::Kind::kEmbedding);
    const Cut& cut = sites[i].cut;
    const int64_t block = sites[i].block;
    add(names.a, adapter->a, true, cut.of_a(), block);
    add(names.b, adapter->b, true, cut.of_b(), block);
    add(names.lora_bias, adapter->bias, false, cut.of_vector(), block);
    // It is neither a bias nor a norm's gain, so transformers' Trainer decays it too.
    add(names.magnitude, adapter->magnitude, true, cut.of_vector(), block);
  }
  Vocabulary& vocabulary = decoder.vocabulary;
  add(PeftNames(vocabulary.embedding.name).token_rows, vocabulary.embedding_rows.values, true);
  add(PeftNames(vocabulary.head.name).token_rows, vocabulary.head_rows.values, true);
  for (const Parameter& parameter : decoder.base_parameters()) {
    if (overlays.contains(parameter.name))
      add(overlay_name(decoder, parameter.name, adapted), *parameter.tensor, parameter.decays, parameter.split,
          parameter.block);
  }
  return all;
}

}  // namespace

std::vector<Parameter> adapter_parameters(Decoder& decoder) {
  return with_overlays(decoder, decoder.overlaid_and_trained);
}

formats::NamedTensors adapter_tensors(Decoder& decoder, const parallel::Group& group) {
  formats::NamedTensors tensors;
  for (const Parameter& parameter : with_overlays(decoder, decoder.overlaid))
    tensors[parameter.name] = parameter.split.whole_of(*parameter.tensor, group);
  // PEFT reads a saved table under both its names, even while they are tied.
  const Vocabulary& vocabulary = decoder.vocabulary;
  if (decoder.config.tied_head && decoder.overlaid_and_trained.contains(vocabulary.embedding.name + ".weight"))
    tensors[PeftNames(vocabulary.head.name).weight] = tensors.at(PeftNames(vocabulary.embedding.name).weight);
  return tensors;
}

}  // namespace graft::model
