// Encodes a row as its objective needs it: as answers, a pair, a judged answer or a prompt.
#pragma once

#include "data/encode.h"

namespace graft::data {

struct EncodedRow : EncodedRecord {
  const Layout* layout = nullptr;  // It is null unless the row was read for its own answers.
  bool is_prompt = false;          // Its one example has no trained token.
  std::string reward_inputs;
};

// `row` has the file's own columns. `text_kind` applies if the row is plain text.
EncodedRow encode_row(Json row, const Columns& columns, const TextFormat* format, const DatasetOptions& options,
                      TextKind text_kind, PromptEncoder& prompts);

}  // namespace graft::data
