// The rows that Hugging Face's load_dataset would give.
#pragma once

#include "cli/tune/recipe.h"
#include "data/rows.h"

namespace graft::cli::tune {

// Hands them to `take` one by one. An InputError if there are none.
void read_rows(const DataSource& source, const data::ReadOptions& reading, const std::function<void(data::Row)>& take);

}  // namespace graft::cli::tune
