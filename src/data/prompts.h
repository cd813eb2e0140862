// Reads rows as prompts to answer. They have the shapes that training reads, but their answers may be missing.
#pragma once

#include "data/load.h"
#include "data/shapes/record.h"

namespace graft::data {

struct Prompts {
  std::vector<fs::path> files;
  std::vector<Json> rows;  // Each has the file's own columns.
  std::vector<std::vector<int32_t>> ids;
};

// A row's prompt is what training puts before its last answer. With `raw`, it is the last turn's text, without the chat
// template. Throws an InputError for the first bad row, or for one that leaves no room for a reply.
Prompts read_prompts(const std::vector<std::string>& sources, const TextFormat& format, const DatasetOptions& options,
                     bool raw);

// Returns the ids of one record's prompt, by the same rules.
std::vector<int32_t> prompt_ids(Record record, const TextFormat& format, const DatasetOptions& options,
                                bool raw = false);

// Removes the answers at the end of a chat, and returns the text of the last.
std::optional<std::string> take_last_answer(text::Chat& chat);

}  // namespace graft::data
