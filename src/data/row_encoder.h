// Reads data files and encodes their rows, on several threads and a few rows at a time.
#pragma once

#include "data/load.h"
#include "data/shapes/columns.h"

namespace graft::data {

// Logs the notices that it writes. Throws as load_dataset does.
void encode_rows(const std::vector<fs::path>& files, const Columns& columns, const TextFormat* format,
                 const DatasetOptions& options, TokenWriter& writer);

}  // namespace graft::data
