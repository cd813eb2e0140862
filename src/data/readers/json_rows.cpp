#include <simdjson.h>

#include <algorithm>

#include "base/error.h"
#include "data/names.h"
#include "data/readers/formats.h"
#include "data/readers/json_text.h"
#include "data/readers/text_file.h"

namespace graft::data {
namespace {

namespace dom = simdjson::dom;

Json convert(dom::element value) {
  switch (value.type()) {
    case dom::element_type::OBJECT: {
      const dom::object members = value.get_object().value_unsafe();
      Json object = object_for(members.size());
      for (const auto [name, member] : members) object[std::string(name)] = convert(member);
      return object;
    }
    case dom::element_type::ARRAY: {
      const dom::array items = value.get_array().value_unsafe();
      Json list = Json::array();
      for (const dom::element item : items) list.push_back(convert(item));
      return list;
    }
    case dom::element_type::STRING:
      return value.get_string().value_unsafe();
    case dom::element_type::INT64:
      return value.get_int64().value_unsafe();
    case dom::element_type::UINT64:
      return value.get_uint64().value_unsafe();
    case dom::element_type::DOUBLE:
      return value.get_double().value_unsafe();
    case dom::element_type::BOOL:
      return value.get_bool().value_unsafe();
    default:
      return nullptr;
  }
}

// Parses with nlohmann_json, which is slower than simdjson, but accepts integers of any size and reports where an error
// is. `first_line` is the line of the file on which `text` starts, or 0 for text that is embedded in a row.
Json parse_carefully(std::string_view text, std::string_view place, int64_t first_line) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth < JsonSplitter::kMaxDepth) return true;
    throw InputError("{}: lists and objects are nested more than {} deep", place, JsonSplitter::kMaxDepth);
  };
  const std::string json = without_non_finite(text);
  try {
    return Json::parse(json, limit_depth);
  } catch (const Json::parse_error& error) {
    std::string_view cause = error.what();  // "[...] parse error at line 1, column 2: ... - CAUSE; last read: ..."
    cause = cause.substr(0, cause.find("; last read"));
    if (const size_t dash = cause.find(" - "); dash != std::string_view::npos) cause.remove_prefix(dash + 3);
    const std::string_view before = std::string_view(json).substr(0, error.byte - 1);
    const int64_t lines = std::ranges::count(trimmed(before), '\n');
    const std::string_view last = trimmed(before.substr(before.size() - std::min<size_t>(before.size(), 30)));
    const std::string where = first_line > 0 && lines > 0 ? fmt::format(" on line {}", first_line + lines) : "";
    throw InputError("{}: not valid JSON{} after `{}`: {}", place, where, last.substr(last.rfind('\n') + 1), cause);
  } catch (const Json::out_of_range&) {
    throw InputError("{}: not valid JSON: a number is too large", place);
  }
}

class JsonRows : public RowReader {
 public:
  JsonRows(FileBytes file, ReadOptions options)
      : file_(std::move(file)), options_(std::move(options)), splitter_(file_.bytes(), file_.name()) {}

  std::optional<Row> next() override {
    std::optional<JsonSplitter::Piece> piece = splitter_.next();
    if (!piece) return std::nullopt;
    file_.reached(piece->text);
    try {
      return Row{parse(*piece), std::move(piece->place)};
    } catch (const InputError& error) {
      if (piece->is_last) throw;
      throw BadRow("{}", error.what());
    }
  }

 private:
  Json parse(const JsonSplitter::Piece& piece) {
    dom::object members;
    if (parser_.parse(piece.text.data(), piece.text.size()).get(members) != simdjson::SUCCESS) {
      if (!simdjson::validate_utf8(piece.text)) {
        throw InputError("{}: the text is not UTF-8; {}", piece.place, encoding_advice(options_));
      }
      Json columns = parse_carefully(piece.text, piece.place, piece.line);
      for (auto& [name, value] : columns.get_ref<Json::object_t&>()) {
        if (options_.ignores(name)) value = nullptr;
      }
      return columns;
    }
    Json columns = object_for(members.size());
    for (const auto [name, value] : members) {
      append_member(columns, name, options_.ignores(name) ? Json() : convert(value));
    }
    return columns;
  }

  FileBytes file_;
  ReadOptions options_;
  JsonSplitter splitter_;
  dom::parser parser_;
};

}  // namespace

std::unique_ptr<RowReader> open_json_rows(FileBytes file, const ReadOptions& options) {
  return std::make_unique<JsonRows>(std::move(file), options);
}

Json parse_embedded_json(std::string_view text, std::string_view field) {
  if (text.starts_with("[{'") || text.starts_with("{'")) {
    throw InputError("{}: is written as Python prints it, which is not JSON; write it with json.dumps", field);
  }
  return parse_carefully(text, field, 0);
}

}  // namespace graft::data
