// YAML with the types that OmegaConf gives it, held as JSON.
#pragma once

#include <set>
#include <string>

#include "base/json.h"

namespace graft::torchtune {

// Scalars are YAML 1.1's, and 3e-4 is a number. An error is an InputError that opens with `place`.
Json parse_yaml(const std::string& text, std::string_view place);

struct YamlMapping {
  Json values;
  std::set<std::string> aliased_keys;  // The top-level keys that hold an anchor which another one uses.
};

YamlMapping read_yaml_mapping(const std::string& file);

enum class KeyOrder { kGiven, kSorted };
std::string yaml_text(const Json& mapping, KeyOrder order = KeyOrder::kGiven);

// A scalar as Python's str() spells it.
std::string python_text(const Json& scalar);

}  // namespace graft::torchtune
