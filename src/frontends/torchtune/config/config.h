// A config as a tree of values: loading, overrides and interpolation. What its keys mean is in recipe.h.
#pragma once

#include <span>
#include "frontends/torchtune/config/yaml.h"

namespace graft::torchtune {

inline constexpr const char* kComponent = "_component_";

// Loads the built-in config of this name, or else the YAML file.
YamlMapping load_config(const std::string& name);

// Each override is `a.b=value` or `~a.b`.
Json with_overrides(Json config, std::span<const std::string> overrides);

// Returns the config with every ${a.b}, ${.sibling} and ${oc.env:NAME,default} replaced, as OmegaConf does.
Json resolved(const Json& config);

// The dotted path of every value that is looked up in resolving these top-level keys.
std::set<std::string> references_of(const Json& config, const std::vector<std::string>& keys);

}  // namespace graft::torchtune
