// Encodes a row's record as token ids and labels.
#pragma once

#include "data/exchange_tokens.h"
#include "data/load.h"
#include "data/shapes/record.h"

namespace graft::data {

struct EncodedRecord {
  std::vector<Example> examples;  // One, unless it is plain text that had to be split. It may have nothing to learn.
  bool was_cut = false;
};

// Where a row of plain text is from. Running text, from a .txt file, is split at the length limit and never truncated.
enum class TextKind { kRow, kRunningText, kUnfinishedRunningText };

// Every id is within the vocabulary, and every sequence within the length limit.
EncodedRecord encode_record(Record record, const TextFormat* format, const DatasetOptions& options, TextKind kind,
                            PromptEncoder& prompts);

}  // namespace graft::data
