// What an adapter does to the rows of the embedding and the head, low-rank updates aside.
#pragma once

#include "export/source.h"

namespace graft::exporting {

struct TokenChanges {
  Tensor new_input_rows, new_output_rows;  // The rows beyond the base's vocabulary. Undefined if there are none.
  std::set<int64_t> older_ids;             // The base's tokens whose rows are replaced, in either table.
  bool replaces_table = false;             // Whether the adapter holds a whole table, not only some rows.
};

enum class Training { kDone, kAhead };  // Before training, every row that will train counts as replaced.

TokenChanges token_changes(const Source& source, Training training);

// Returns a token that the base's tokenizer lacks, but whose id is among `ids`. That can happen because some embeddings
// have more rows than their tokenizer has tokens.
std::optional<std::string> added_token_among(const Source& source, const std::set<int64_t>& ids);

}  // namespace graft::exporting
