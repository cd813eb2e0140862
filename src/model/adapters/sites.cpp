#include "model/adapters/sites.h"

#include <fmt/ranges.h>

#include <set>

#include "base/spelling.h"

namespace graft::model {
namespace {

using Kind = Site::Kind;

std::string parent(const std::string& path) { return path.substr(0, path.rfind('.')); }
std::string last_part(const std::string& path) { return path.substr(path.rfind('.') + 1); }

std::string short_name(const Site& site) {
  if (site.is_stack() && site.needs_own_name) return last_part(parent(site.path)) + "." + last_part(site.path);
  return site.kind == Kind::kRouter ? last_part(parent(site.path)) + ".weight" : last_part(site.path);
}

std::vector<std::string> names_of(const Site& site) {
  std::vector<std::string> names = site.aliases;
  names.push_back(site.path);
  return names;
}

std::function<bool(const std::string&)> matcher(const std::string& target) {
  if (!formats::is_regular_expression(target))
    return [target](const std::string& path) { return path == target || path.ends_with("." + target); };
  return [pattern = formats::PathPattern(target, spell("lora-targets"))](const std::string& path) {
    return pattern.matches(path);
  };
}

std::string escaped(const std::string& path) {
  std::string text;
  for (const char each : path) text += each == '.' ? "\\." : std::string(1, each);
  return text;
}

// One regular expression for these endings and whole paths. Bare endings would also match in the other towers.
std::string text_tower_pattern(const std::set<std::string>& targets, const ModuleNames& names) {
  const std::string body = names.loaded_name(names.body);
  std::vector<std::string> endings, choices;
  for (const std::string& target : targets) {
    const bool is_whole = target.starts_with(body) || target == names.loaded_name(names.head);
    (is_whole ? choices : endings).push_back(escaped(target));
  }
  if (!endings.empty()) choices.push_back(fmt::format("{}(.*\\.)?({})", escaped(body), fmt::join(endings, "|")));
  return fmt::format("({})", fmt::join(choices, "|"));
}

Site stack_site(const Linear& linear, const ExpertStack& stack, const ModuleNames& names, int64_t block) {
  const Partition partition = linear.partition();
  Site site{.kind = partition.kind == Partition::Kind::kColumn ? Kind::kExpertsIn : Kind::kExpertsOut,
            .key = stack.name,
            .path = names.loaded_name(stack.name),
            .in = linear.parts[0].weight.in,
            .out = linear.width(),
            .block = block,
            .partition = partition,
            .copies = stack.experts};
  for (const Projection& part : linear.parts) site.aliases.push_back(parent(site.path) + "." + last_part(part.name));
  return site;
}

void refuse_if_unadaptable(const Decoder& decoder, const std::string& target) {
  const ModuleNames& names = decoder.config.names;
  const auto matches = matcher(target);
  for (const auto& projections : {decoder.tables(), decoder.projections()}) {
    for (const Projection* each : projections) {
      if (names.is_adaptable(each->name) || !matches(names.loaded_name(each->name))) continue;
      throw InputError("{}: PEFT can't load an adapter on {} in a {} model; leave '{}' out", spell("lora-targets"),
                       names.loaded_name(each->name), decoder.config.family, target);
    }
  }
}

}  // namespace

std::vector<Site> sites_of(const Decoder& decoder, const Adapter& adapter) {
  const ModuleNames& names = decoder.config.names;
  std::vector<Site> sites;
  const auto add = [&](Kind kind, const Projection& projection, const ops::Weight& weight, int64_t block) {
    if (!names.is_adaptable(projection.name)) return;
    const std::string module = names.loaded_name(projection.name);
    sites.push_back({kind, projection.name, module, weight.in, weight.out, block, projection.partition});
    if (kind != Kind::kRouter) return;
    sites.back().path += ".weight";
    sites.back().aliases = {module};
  };
  for (const Projection* table : decoder.tables()) {
    const Kind kind = table == &decoder.vocabulary.head ? Kind::kHead : Kind::kEmbedding;
    add(kind, *table, decoder.table_under(*table, adapter).weight, -1);
  }
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      if (linear->stack) {
        if (linear->stack->index == 0) sites.push_back(stack_site(*linear, *linear->stack, names, stage.block));
        continue;
      }
      for (const Projection& part : linear->parts)
        add(linear->is_router ? Kind::kRouter : Kind::kLinear, part, part.weight, stage.block);
    }
  }
  for (Site& site : sites) {
    site.needs_own_name = site.is_parameter() && !decoder.config.mixture.adapted_as_modules;
    if (site.needs_own_name) site.aliases.clear();
  }
  return sites;
}

// When both stacks of a block's experts are adapted, PEFT nests the first's wrapper inside the second's.
std::string module_of(const std::vector<Site>& sites, size_t index, const Adapter& adapter) {
  const Site& site = sites[index];
  if (!site.is_parameter()) return site.path;
  const bool is_nested = site.kind == Kind::kExpertsIn && adapter.low_ranks.contains(sites[index + 1].key);
  return parent(site.path) + (is_nested ? ".base_layer" : "");
}

std::vector<Site> choose_sites(const Decoder& decoder, const formats::LoraConfig& config,
                               std::span<const int64_t> blocks) {
  for (const int64_t block : blocks) {
    if (block < 0 || block >= decoder.config.blocks) {
      throw InputError("{}: the model has layers 0 to {}", spell("layers-to-transform", block),
                       decoder.config.blocks - 1);
    }
  }
  const std::vector<Site> sites = sites_of(decoder);
  std::set<std::string> named;
  for (const std::string& target : config.targets) {
    const auto matches = matcher(target);
    bool found = false;
    for (const Site& site : sites) {
      if (site.needs_own_name && !target.ends_with(short_name(site))) continue;
      for (const std::string& name : names_of(site)) {
        if (target == "all-linear" ? site.block < 0 : !matches(name)) continue;
        named.insert(name);
        found = true;
      }
    }
    if (found) continue;
    refuse_if_unadaptable(decoder, target);
    std::set<std::string> names;
    for (const Site& site : sites) names.insert(short_name(site));
    throw InputError("{}: '{}' matches no module of this model; use all-linear, or any of {}", spell("lora-targets"),
                     target, fmt::join(names, ", "));
  }

  std::vector<Site> chosen;
  const auto is_named = [&](const std::string& name) { return named.contains(name); };
  for (const Site& site : sites) {
    if (site.aliases.size() == 2 && is_named(site.aliases[0]) != is_named(site.aliases[1])) {
      throw InputError("{}: PEFT gives {} and {} one adapter; name both, or {}", spell("lora-targets"),
                       last_part(site.aliases[0]), last_part(site.aliases[1]), last_part(site.path));
    }
    const bool in_blocks = blocks.empty() || site.block < 0 || std::ranges::find(blocks, site.block) != blocks.end();
    if (in_blocks && !config.saves(site.path) && std::ranges::any_of(names_of(site), is_named)) chosen.push_back(site);
  }
  if (chosen.empty())
    throw InputError("{}: the other options leave none of these modules to adapt", spell("lora-targets"));
  return chosen;
}

void name_adapted_sites(const Decoder& decoder, const Adapter& adapter, formats::LoraConfig& config) {
  const std::vector<Site> sites = sites_of(decoder);
  std::set<std::string> left_out, modules, parameters;
  for (const Site& site : sites) {
    if (!adapter.low_ranks.contains(site.key)) left_out.insert(short_name(site));
  }
  for (const Site& site : sites) {
    if (!adapter.low_ranks.contains(site.key)) continue;
    const std::string name = short_name(site);
    (site.is_parameter() ? parameters : modules).insert(left_out.contains(name) ? site.path : name);
  }
  config.targets.assign(modules.begin(), modules.end());
  if (decoder.config.is_multimodal && !modules.empty())
    config.targets = {text_tower_pattern(modules, decoder.config.names)};
  config.target_parameters.assign(parameters.begin(), parameters.end());
}

}  // namespace graft::model
