// Exports a merged model, for transformers and any server that reads its format.
#pragma once

#include "model/adapters/merging.h"
#include "model/weights/rounding.h"

namespace graft::exporting {

// Returns the config.json to save with weights of this type.
Json config_for(Json config, at::ScalarType type);

// Throws an InputError if the model can't be written.
void check_merged(const model::MergedModel& merged);

// Writes config.json and the weights, one tensor at a time.
void write_merged(const model::MergedModel& merged, at::ScalarType type, model::Rounding rounding, int64_t shard_bytes,
                  const fs::path& folder);

}  // namespace graft::exporting
