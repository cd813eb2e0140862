// torchtune silently drops the parts of a row that its builders don't read. Here such a part stops the run, unless it
// is metadata or the config has said that it may go unread.
#pragma once

#include "frontends/torchtune/dataset/turns.h"

namespace graft::torchtune {

// These throw an InputError that names the part, and the setting that would allow it.
// `turns` are what was made of the row, and `read_columns` the columns that went into them.
void check_unread_columns(const Json& row, const std::vector<std::string>& read_columns, const std::vector<Turn>& turns,
                          const DatasetSettings& dataset);
void check_unread_keys(const Json& message, const DatasetSettings& dataset);

}  // namespace graft::torchtune
