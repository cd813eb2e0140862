// For transformers, and any server that reads its models.
#pragma once

#include "model/merging.h"
#include "model/rounding.h"

namespace graft::exporting {

// A config.json, to go with weights of this type.
Json config_for(Json config, at::ScalarType type);

// Writes config.json and the weights, one tensor at a time.
void write_merged(const model::MergedModel& merged, at::ScalarType type, model::Rounding rounding, int64_t shard_bytes,
                  const fs::path& folder);

}  // namespace graft::exporting
