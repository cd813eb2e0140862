#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "base/files.h"

namespace graft {

// Keeps key order, which chat templates and PEFT's patterns depend on. Look-up is linear in the keys.
using Json = nlohmann::ordered_json;

// A syntax error is an InputError that opens with `place`.
Json parse_json(std::string_view text, std::string_view place);
Json read_json(const fs::path& path);
void write_json(const fs::path& path, const Json& value);

}  // namespace graft
