// Data files as a sequence of JSON objects, whatever their format.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "data/notice.h"

namespace graft::data {

struct Row {
  // An object with every column of the row. An ignored one is null. A value that JSON can't hold (an image) or that
  // can't be read (a spreadsheet's #REF!) is binary, so it is an error only where it is used; see unusable.h.
  Json columns;
  std::string place;          // "train.jsonl:41", "train.json:203 (row 41)", "train.parquet (row 41)"
  bool is_continued = false;  // The row is a part of a very long running text, which goes on in the next row.
};

using WantsColumn = std::function<bool(std::string_view name)>;

struct ReadOptions {
  WantsColumn is_known;    // The names that identify a table's header.
  WantsColumn is_ignored;  // Columns that needn't be decoded. It may be empty.
  // The iconv name of the encoding of text that is not UTF-8 and has no byte-order mark. It may be empty.
  std::string encoding;
  // An error suggests --encoding or --skip-bad-rows only if the command has that flag.
  bool has_encoding_flag = true;
  bool has_skip_flag = true;

  bool ignores(std::string_view column) const { return is_ignored && is_ignored(column); }
};

// A fault in one row, after which the reader can go on.
class BadRow : public InputError {
 public:
  using InputError::InputError;
};

class RowReader {
 public:
  virtual ~RowReader() = default;
  // Returns nothing at the end of the file. A damaged row is an InputError that opens with its place.
  virtual std::optional<Row> next() = 0;
};

// The content decides the format where it can, since files are often misnamed.
std::unique_ptr<RowReader> open_rows(const fs::path& path, const ReadOptions& options,
                                     const Notify& notify = log_notice);

// Parses JSON that a row holds as a string. `field` opens the error message.
Json parse_embedded_json(std::string_view text, std::string_view field);

// Adds a member in constant time, without looking for one of the same name.
inline void append_member(Json& object, std::string_view name, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(std::string(name), std::move(value));
}

// Returns an empty object with capacity for its members, because growing an object makes a deep copy of each.
inline Json object_for(size_t members) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(members);
  return object;
}

}  // namespace graft::data
