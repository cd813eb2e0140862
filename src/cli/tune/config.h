// A config as a tree of values: loading, overrides and interpolation. What its keys mean is in recipe.h.
#pragma once

#include "cli/options.h"
#include "cli/tune/yaml.h"

namespace graft::cli::tune {

inline constexpr const char* kComponent = "_component_";

// A built-in config's name, or else a YAML file.
YamlMapping load_config(const std::string& name);

// Each is `a.b=value` or `~a.b`.
Json with_overrides(Json config, Arguments overrides);

// With every ${a.b}, ${.sibling} and ${oc.env:NAME,default} replaced, as OmegaConf does.
Json resolved(const Json& config);

// The dotted path of every value that is looked up in resolving these top-level keys.
std::set<std::string> references_of(const Json& config, const std::vector<std::string>& keys);

}  // namespace graft::cli::tune
