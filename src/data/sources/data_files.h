// Which files hold data, going by their names. The same rules serve hub repositories and local folders.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/sources/splits.h"

namespace graft::data {

inline constexpr std::string_view kDataFormats = "JSON, JSON Lines, Parquet, Arrow, CSV, TSV, xlsx or .txt";

// Returns the extension in lower case, without that of any compression: ".csv" for "a.CSV.gz".
std::string format_extension(std::string_view path);
bool has_data_extension(std::string_view path);

// Returns the data files: not metadata, hidden files, or plain-text notes and lists that lie beside files of rows.
std::vector<std::string> data_among(const std::vector<std::string>& paths);

// Data sets often hold the same rows in several formats, under names that differ only in the extension, in a folder
// named for the format, or in the numbering of shards. Of such copies, keeps the format that says most about its
// values, and no compressed file whose unpacked copy is there too.
std::vector<std::string> in_best_format(const std::vector<std::string>& paths);

// Throws an InputError that starts with `place` if a file of the split is in a format that can't be read, such as .xls
// or .zip, and has no readable copy. Its rows would otherwise be silently missing.
void refuse_unreadable_data(const std::vector<std::string>& paths, Split split, std::string_view place);

}  // namespace graft::data
