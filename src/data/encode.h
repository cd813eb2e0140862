// From what a row says to token ids and labels.
#pragma once

#include "data/exchange_tokens.h"
#include "data/load.h"
#include "data/shapes/record.h"

namespace graft::data {

struct EncodedRecord {
  std::vector<Example> examples;  // One, unless it is plain text that had to be split. It may have nothing to learn.
  bool was_cut = false;
};

// What a row of plain text is. Running text was never meant as one row, so even --max-length splits it.
enum class TextKind { kRow, kRunningText, kUnfinishedRunningText };

// Every id is within the vocabulary, and every sequence within the length limit.
EncodedRecord encode_record(Record record, const TextFormat* format, const DatasetOptions& options, TextKind kind,
                            PromptEncoder& prompts);

}  // namespace graft::data
