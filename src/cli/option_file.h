// Options as YAML: --config, and a run's run.yaml.
#pragma once

#include "cli/options.h"

namespace graft::cli {

// In a run's folder, the chat template that it was given.
inline constexpr const char* kTemplateFile = "chat_template.jinja";

// The file's values for `moot_keys`, which are written as in a Precedence, are passed over.
void read_config(const Options& options, const std::string& path, const std::vector<std::string>& moot_keys = {});

}  // namespace graft::cli
