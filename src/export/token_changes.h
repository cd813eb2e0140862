// What an adapter does to the rows of the embedding and the head, low-rank updates aside.
#pragma once

#include "export/source.h"

namespace graft::exporting {

struct TokenChanges {
  Tensor new_input_rows, new_output_rows;  // Those past the base's last. Undefined if there are none.
  std::set<int64_t> older_ids;             // Of the base's own rows that are replaced, in either table.
  bool replaces_table = false;             // Whether the adapter holds a whole table, not only some rows.
};

enum class Training { kDone, kAhead };  // If ahead, every row that will train counts as replaced.

TokenChanges token_changes(const Source& source, const model::Decoder& base, Training training);

// A token that the base's tokenizer lacks, but whose id is one of these. Some tables are longer than their tokenizer.
std::optional<std::string> added_token_among(const Source& source, const std::set<int64_t>& ids);

}  // namespace graft::exporting
