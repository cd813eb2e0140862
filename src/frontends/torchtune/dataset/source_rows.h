// The rows that Hugging Face's load_dataset would give.
#pragma once

#include "data/readers/rows.h"
#include "frontends/torchtune/config/recipe.h"

namespace graft::torchtune {

// Hands the rows to `take` one by one. Throws an InputError if there are none.
void read_rows(const DataSource& source, const data::ReadOptions& reading, const std::function<void(data::Row)>& take);

}  // namespace graft::torchtune
