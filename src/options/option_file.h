// Options in YAML: a user's config file, and a run's run.yaml.
#pragma once

#include "options/option.h"

namespace graft {

// The name, in a run's folder, of the copy of the chat template that the run was given.
inline constexpr const char* kTemplateFile = "chat_template.jinja";

// Sets the options that the file has a value for, except for `cancelled_keys`, which are written as in a Precedence.
void read_option_file(const Options& options, const std::string& path,
                      const std::vector<std::string>& cancelled_keys = {});

// Returns a file that read_option_file reads back. `instead` has values, by option name, to write in place of the
// options' own.
std::string to_yaml(const Options& options, const Json& instead = Json::object());

}  // namespace graft
