// The keys of a config that no recipe reads. torchtune silently ignores them.
#pragma once

#include "frontends/torchtune/config/section.h"

namespace graft::torchtune {

// Throws an InputError for a top-level key that may be a mistake, such as lr=1e-5 for optimizer.lr=1e-5. The keys that
// remain are variables, which the config refers to, and the file's notes. `root` is the resolved `config`, after the
// recipe has read it. `file` is that config before the overrides.
void refuse_unused_keys(const Section& root, const Json& config, const YamlMapping& file);

// The config, resolved or not, without any value that may be a secret. A key's name doesn't show whether it is one, so
// this hides all the settings of the metric logger but a few known ones, and the parts of `unread_keys` that nothing
// refers to. Graft needs none of them. `logger` is the resolved metric_logger.
Json without_secrets(Json config, const Json& logger, const std::vector<std::string>& unread_keys);

// Whether this key of a metric logger is known to be a label or a switch.
bool is_plain_logger_key(std::string_view key);

}  // namespace graft::torchtune
