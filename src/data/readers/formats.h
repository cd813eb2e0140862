// The reader of each format, for open_rows to choose from. A text file must already have been converted to UTF-8.
#pragma once

#include "data/readers/file_bytes.h"
#include "data/readers/rows.h"

namespace graft::data {

std::unique_ptr<RowReader> open_json_rows(FileBytes file, const ReadOptions& options);
std::unique_ptr<RowReader> open_parquet_rows(FileBytes file, const ReadOptions& options);
std::unique_ptr<RowReader> open_arrow_rows(FileBytes file, const ReadOptions& options);
std::unique_ptr<RowReader> open_csv_rows(FileBytes file, const ReadOptions& options);
std::unique_ptr<RowReader> open_xlsx_rows(FileBytes file, const ReadOptions& options);

// Whether text opens with a header of known columns. With `may_be_prose`, one word on a line is not enough.
bool has_csv_header(std::string_view text, const WantsColumn& is_known, bool may_be_prose);

}  // namespace graft::data
