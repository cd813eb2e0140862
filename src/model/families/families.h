// Reads a model's config.json. Each other file of this folder describes one family, with its close relatives: its
// layers, their names on disk, and what llama.cpp and vLLM can do with it.
#pragma once

#include "model/config.h"

namespace graft::model {

// A setting that changes the mathematics and isn't implemented is refused by name.
Config read_config(const Settings& settings);
inline Config read_config(const fs::path& folder) { return read_config(Settings::read(folder / "config.json")); }

}  // namespace graft::model
