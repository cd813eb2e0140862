// From a row to a conversation, as torchtune's data sets make it.
#pragma once

#include "frontends/torchtune/config/recipe.h"

namespace graft::torchtune {

struct Turn {
  std::string role;                // system, user or assistant
  std::vector<std::string> parts;  // Each part is tokenised by itself.
  bool trained = false;            // The whole turn is trained, including its header.
};

// The columns that read_turns reads, where a row has them.
std::vector<std::string> columns_to_read(const DatasetSettings& dataset);

// Errors name the column; the caller adds the row's place.
std::vector<Turn> read_turns(const Json& row, const DatasetSettings& dataset);

}  // namespace graft::torchtune
