#include "model/sites.h"

#include <fmt/ranges.h>

namespace graft::model {
namespace {

using Kind = Site::Kind;

std::string parent(const std::string& path) { return path.substr(0, path.rfind('.')); }

std::string short_name(const Site& site) {
  return site.kind == Kind::kRouter ? "gate.weight" : site.path.substr(site.path.rfind('.') + 1);
}

// A site also answers to its names in the checkpoint.
std::vector<std::string> names_of(const Site& site) {
  const std::string around = parent(site.path);
  if (site.kind == Kind::kRouter) return {site.path, around};
  if (site.kind == Kind::kExpertsIn) return {site.path, around + ".w1", around + ".w3"};
  if (site.kind == Kind::kExpertsOut) return {site.path, around + ".w2"};
  return {site.path};
}

std::function<bool(const std::string&)> matcher(const std::string& target) {
  if (!formats::is_regular_expression(target))
    return [target](const std::string& path) { return path == target || path.ends_with("." + target); };
  return [pattern = formats::PathPattern(target, "--lora-targets")](const std::string& path) {
    return pattern.matches(path);
  };
}

}  // namespace

std::string loaded_name(std::string name) {
  constexpr std::string_view kStored = ".block_sparse_moe.";
  const size_t at = name.find(kStored);
  return at == std::string::npos ? name : name.replace(at, kStored.size(), ".mlp.");
}

std::vector<Site> sites_of(Decoder& decoder) {
  std::vector<Site> sites;
  const auto add = [&](Kind kind, const std::string& path, Projection& projection, int64_t block) {
    sites.push_back(
        {kind, path, &projection.adapter, projection.weight.in, projection.weight.out, block, 1, projection.cut});
  };
  for (Projection* table : decoder.tables())
    add(table == &decoder.vocabulary.head ? Kind::kHead : Kind::kEmbedding, table->name, *table, -1);
  const Config& config = decoder.config;
  for (Stage& stage : decoder.stages) {
    if (stage.experts.each.empty()) {
      for (Linear* linear : {&stage.in, &stage.out}) {
        for (Projection& part : linear->parts) add(Kind::kLinear, part.name, part, stage.block);
      }
      continue;
    }
    const std::string router = loaded_name(stage.in.parts[0].name);
    add(Kind::kRouter, router + ".weight", stage.in.parts[0], stage.block);
    sites.push_back({Kind::kExpertsIn, parent(router) + ".experts.gate_up_proj", &stage.experts.in_adapter,
                     config.hidden, 2 * config.intermediate, stage.block, config.mixture.experts,
                     stage.experts.in_cut});
    sites.push_back({Kind::kExpertsOut, parent(router) + ".experts.down_proj", &stage.experts.out_adapter,
                     config.intermediate, config.hidden, stage.block, config.mixture.experts, stage.experts.out_cut});
  }
  return sites;
}

// Two adapters on one module are nested, with the first inside.
std::string module_of(const std::vector<Site>& sites, size_t index) {
  const Site& site = sites[index];
  if (!site.is_parameter()) return site.path;
  return parent(site.path) + (site.kind == Kind::kExpertsIn && *sites[index + 1].adapter ? ".base_layer" : "");
}

std::vector<Site> choose_sites(Decoder& decoder, const formats::LoraConfig& config, std::span<const int64_t> blocks) {
  for (const int64_t block : blocks) {
    if (block < 0 || block >= decoder.config.blocks)
      throw InputError("--layers-to-transform {}: the model has layers 0 to {}", block, decoder.config.blocks - 1);
  }
  const std::vector<Site> sites = sites_of(decoder);
  std::set<std::string> named;
  for (const std::string& target : config.targets) {
    const auto matches = matcher(target);
    bool found = false;
    for (const Site& site : sites) {
      for (const std::string& name : names_of(site)) {
        if (target == "all-linear" ? site.block < 0 : !matches(name)) continue;
        named.insert(name);
        found = true;
      }
    }
    if (found) continue;
    std::set<std::string> names;
    for (const Site& site : sites) names.insert(short_name(site));
    throw InputError("--lora-targets: '{}' matches no module of this model; use all-linear, or any of {}", target,
                     fmt::join(names, ", "));
  }

  std::vector<Site> chosen;
  for (const Site& site : sites) {
    const std::vector<std::string> names = names_of(site);
    if (site.kind == Kind::kExpertsIn && named.contains(names[1]) != named.contains(names[2]))
      throw InputError("--lora-targets: PEFT gives w1 and w3 one adapter; name both, or gate_up_proj");
    const bool in_blocks = blocks.empty() || site.block < 0 || std::ranges::find(blocks, site.block) != blocks.end();
    if (in_blocks && !config.saves(site.path) &&
        std::ranges::any_of(names, [&](const std::string& name) { return named.contains(name); }))
      chosen.push_back(site);
  }
  if (chosen.empty()) throw InputError("--lora-targets: the other options leave none of these modules to adapt");
  return chosen;
}

void name_adapted_sites(Decoder& decoder, formats::LoraConfig& config) {
  const std::vector<Site> sites = sites_of(decoder);
  std::set<std::string> left_out, modules, parameters;
  for (const Site& site : sites) {
    if (!*site.adapter) left_out.insert(short_name(site));
  }
  for (const Site& site : sites) {
    const std::string name = short_name(site);
    if (*site.adapter) (site.is_parameter() ? parameters : modules).insert(left_out.contains(name) ? site.path : name);
  }
  config.targets.assign(modules.begin(), modules.end());
  config.target_parameters.assign(parameters.begin(), parameters.end());
}

}  // namespace graft::model
