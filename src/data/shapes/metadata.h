// Distinguishes columns that only describe a row from columns that are part of its content.
#pragma once

#include <string_view>
#include <vector>

#include "data/shapes/fields.h"

namespace graft::data {

// Whether a column is plainly metadata: an id, a source, a score, a date, a count or a category.
bool is_metadata(const Field& field);

// Whether a value says nothing that `texts` don't. It may quote them, as UltraChat's `prompt` does, or be made of them
// and a prompt format's own words, as Alpaca's `text` is.
bool only_repeats(const Json& value, const std::vector<std::string_view>& texts);

// Adds every string that the value holds, at any depth.
void add_texts(const Json& value, std::vector<std::string_view>& texts);

}  // namespace graft::data
