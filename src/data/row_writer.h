// Writes rows of results as JSON Lines or as CSV.
#pragma once

#include <span>
#include <vector>

#include "base/files.h"
#include "base/json.h"

namespace graft::data {

// Throws an InputError unless the rows can be written to `file`: its name must end in .jsonl or .csv, its folder must
// be writable, and it must be none of `inputs`. It makes the folder if need be.
void check_rows_file(const fs::path& file, std::span<const fs::path> inputs);

// Returns the row as one line of JSON, with null for a value that JSON can't hold.
std::string json_line(Json row);

// Replaces the file atomically. A CSV file has every column that any row has, and is made for a spreadsheet: it starts
// with a byte-order mark, and text that would be taken for a formula gets an apostrophe in front.
void write_rows(const fs::path& file, std::span<const Json> rows);

}  // namespace graft::data
