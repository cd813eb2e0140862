#include "model/adapters/starting.h"

#include <set>

#include "base/random.h"
#include "base/spelling.h"
#include "model/adapters/loading.h"
#include "model/adapters/sites.h"
#include "model/random_matrices.h"

namespace graft::model {
namespace {

using formats::LoraConfig;

LowRank fresh_low_rank(const Site& site, const LoraConfig& config, uint64_t key) {
  const int64_t rank = config.rank_of(site.path) * site.copies;
  LowRank low_rank{.scale = config.scale_of(site.path), .dropout = config.dropout, .dora = config.dora};
  if (site.kind == Site::Kind::kEmbedding) {
    low_rank.a = at::zeros({rank, site.in}, at::kFloat);
    low_rank.b = normal_matrix(site.out, rank, key);
  } else {
    low_rank.a = uniform_matrix(rank, site.in, key).mul_(2).sub_(1).div_(std::sqrt(static_cast<double>(site.in)));
    low_rank.b = at::zeros({site.out, rank}, at::kFloat);
  }
  if (config.lora_bias) low_rank.bias = at::zeros({site.out}, at::kFloat);
  return low_rank;
}

std::string module_with(const std::string& parameter) { return parameter.substr(0, parameter.rfind('.')); }

// Makes the base parameters that modules_to_save and `bias` name train, once the low-rank updates are in place.
void train_replacements(const Decoder& decoder, const LoraConfig& config, Adapter& adapter) {
  std::unordered_map<std::string, ops::Weight> matrices;
  for (const auto& projections : {decoder.tables(), decoder.projections()}) {
    for (const Projection* each : projections)
      matrices[each->name + ".weight"] = decoder.table_under(*each, adapter).weight;
  }
  for (const ConstParameter& parameter : decoder.parameters(adapter)) {
    const std::string module = module_with(parameter.name);
    const bool bias_trains = config.bias == "all" || (config.bias == "lora_only" && adapter.low_ranks.contains(module));
    if (!config.saves(decoder.config.names.loaded_name(module)) && !(bias_trains && parameter.name.ends_with(".bias")))
      continue;
    if (decoder.is_bare(parameter.name)) {
      throw InputError("{}: {} trains only with {}",
                       spell(config.saves(decoder.config.names.loaded_name(module)) ? "modules-to-save" : "train-bias"),
                       parameter.name, spell("method", "full"));
    }
    const ops::Weight& matrix = matrices[parameter.name];
    const Replacement start{.value = matrix.encoding ? matrix.dense() : *parameter.tensor,
                            .transposed = matrix.transposed};
    adapter.replacements.try_emplace(parameter.name, start).first->second.role = Replacement::Role::kTrained;
  }
}

void check_patterns(const std::vector<formats::ModuleValue>& entries, const std::vector<Site>& sites,
                    const std::string& option) {
  for (const formats::ModuleValue& entry : entries) {
    if (std::ranges::none_of(sites, [&](const Site& site) { return entry.pattern.matches(site.path); }))
      throw InputError("{}: '{}' matches none of the adapted modules, such as {}", option, entry.key, sites[0].path);
  }
}

void check_saved_modules(const Decoder& decoder, const Adapter& adapter, const LoraConfig& config) {
  const ModuleNames& names = decoder.config.names;
  std::vector<std::string> modules = {names.loaded_name(names.head)};
  for (const ConstParameter& parameter : decoder.parameters(adapter))
    modules.push_back(names.loaded_name(module_with(parameter.name)));
  for (const std::string& ending : config.modules_to_save) {
    const LoraConfig alone{.modules_to_save = {ending}};
    if (std::ranges::none_of(modules, [&](const std::string& module) { return alone.saves(module); }))
      throw InputError("{}: '{}' matches no module of this model", spell("modules-to-save"), ending);
  }
  const auto is_bias = [](const auto& entry) { return entry.first.ends_with(".bias"); };
  if (config.bias != "none" && std::ranges::none_of(adapter.replacements, is_bias)) {
    throw InputError("{}: there is no such bias in this model; {} adds biases", spell("train-bias", config.bias),
                     spell("lora-bias"));
  }
}

// PEFT matches modules_to_save by their endings, which a multimodal model's other towers may share. So each becomes the
// whole paths that it stands for in the text model.
void spell_out_saved_modules(const Decoder& decoder, LoraConfig& config) {
  if (!decoder.config.is_multimodal) return;
  const ModuleNames& names = decoder.config.names;
  std::vector<std::string> modules = {names.head};
  for (const ConstParameter& parameter : decoder.parameters(no_adapter()))
    modules.push_back(module_with(parameter.name));
  std::set<std::string> paths;
  for (const std::string& module : modules) {
    const std::string path = names.loaded_name(module) + ".";
    for (const std::string& ending : config.modules_to_save) {
      if (const size_t at = path.find(ending + "."); at != std::string::npos)
        paths.insert(path.substr(0, at + ending.size()));
    }
  }
  config.modules_to_save.assign(paths.begin(), paths.end());
}

// A run must not train what PEFT couldn't load afterwards.
void check_peft_can_load(const Decoder& decoder, const Adapter& adapter, const LoraConfig& config) {
  if (config.bias == "all" && decoder.config.mixture.expert.bias)
    throw InputError("{}: the experts' biases train only with {}", spell("train-bias", "all"), spell("method", "full"));
  if (config.lora_bias && config.dora) throw InputError("{}: PEFT doesn't have it with DoRA", spell("lora-bias"));
  for (const Site& site : sites_of(decoder)) {
    if (site.is_stack() && config.saves(site.path))
      throw InputError("{}: the experts train whole only with {}", spell("modules-to-save"), spell("method", "full"));
    if (!adapter.low_ranks.contains(site.key)) continue;
    if (site.is_parameter() && (config.dora || config.lora_bias || config.dropout > 0)) {
      throw InputError("PEFT has no DoRA, {} or {} on a router or experts; leave those modules out, with {}",
                       spell("lora-bias"), spell("lora-dropout"), spell("lora-targets", "q_proj,k_proj,v_proj,o_proj"));
    }
    if (site.kind == Site::Kind::kEmbedding && config.lora_bias) {
      throw InputError("{}: PEFT doesn't have it on an embedding; leave {} out of the targets", spell("lora-bias"),
                       site.path);
    }
    if (site.block < 0 && config.ensure_weight_tying && decoder.vocabulary.is_tied(adapter))
      throw InputError("ensure_weight_tying can't be trained with LoRA on {}, only with modules_to_save", site.path);
  }
}

// PEFT's copy of a saved table breaks the tie, unless ensure_weight_tying is set, which saves both tables.
void settle_tied_tables(const Decoder& decoder, LoraConfig& config, Adapter& adapter) {
  const ModuleNames& names = decoder.config.names;
  const std::array tables = {names.loaded_name(names.tokens), names.loaded_name(names.head)};
  if (!decoder.config.tied_head || (!config.saves(tables[0]) && !config.saves(tables[1]))) return;
  if (!config.ensure_weight_tying) return untie_head(decoder, adapter);
  for (const std::string& table : tables) {
    if (!config.saves(table)) config.modules_to_save.push_back(table);
  }
}

}  // namespace

Adapter start_adapter(const Decoder& decoder, LoraConfig& config, uint64_t seed, std::span<const int64_t> blocks) {
  Adapter adapter;
  settle_tied_tables(decoder, config, adapter);
  const std::vector<Site> sites = choose_sites(decoder, config, blocks);
  check_patterns(config.rank_pattern, sites, spell("rank-pattern"));
  check_patterns(config.alpha_pattern, sites, spell("alpha-pattern"));
  if (std::ranges::any_of(
          sites, [](const Site& site) { return site.kind == Site::Kind::kExpertsIn && !site.needs_own_name; })) {
    // One update stands for those of gate and up, so PEFT doubles its rank and its alpha.
    config.rank_pattern.emplace_back(".*\\.gate_up_proj", static_cast<double>(2 * config.rank), "rank_pattern");
    config.alpha_pattern.emplace_back(".*\\.gate_up_proj", 2 * config.alpha, "alpha_pattern");
  }
  for (const Site& site : sites) adapter.low_ranks[site.key] = fresh_low_rank(site, config, derive(seed, site.path));
  train_replacements(decoder, config, adapter);
  check_saved_modules(decoder, adapter, config);
  check_peft_can_load(decoder, adapter, config);
  spell_out_saved_modules(decoder, config);
  name_adapted_sites(decoder, adapter, config);
  return adapter;
}

Adapter continue_adapter(const Decoder& decoder, formats::PeftAdapter saved, float dropout, LoraConfig& config) {
  saved.config.dropout = dropout;
  config = saved.config;
  Adapter adapter = load_adapter(decoder, saved);
  train_replacements(decoder, config, adapter);
  if (saved.new_input_rows.defined() || saved.new_output_rows.defined())
    throw InputError("{}: is laid out for vLLM 0.11; continue from the adapter that it was made from", saved.place);
  const auto has_own_update = [&](const Projection& part) { return adapter.low_ranks.contains(part.name); };
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      if (linear->stack && std::ranges::any_of(linear->parts, has_own_update))
        throw InputError("{}: has an adapter for each expert; load and save it with today's PEFT first", saved.place);
    }
  }
  const std::vector<Site> sites = sites_of(decoder, adapter);
  for (const auto& [module, low_rank] : adapter.low_ranks) {
    if (std::ranges::count(sites, module, &Site::key) > 0) continue;
    throw InputError("{}: adapts {}, which today's PEFT couldn't load; merge it, and train on the result", saved.place,
                     module);
  }
  check_peft_can_load(decoder, adapter, config);
  spell_out_saved_modules(decoder, config);
  name_adapted_sites(decoder, adapter, config);
  return adapter;
}

}  // namespace graft::model
