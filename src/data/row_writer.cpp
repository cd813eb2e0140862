#include "data/row_writer.h"

#include <unistd.h>

#include <charconv>

#include "base/error.h"
#include "base/spelling.h"
#include "data/names.h"

namespace graft::data {
namespace {

bool is_csv_name(const fs::path& file) { return same_name(file.extension().string(), ".csv"); }

void drop_binary_values(Json& value) {
  if (value.is_binary()) value = nullptr;
  if (!value.is_structured()) return;
  for (Json& item : value) drop_binary_values(item);
}

std::string dumped(Json value) {
  drop_binary_values(value);
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A negative number starts with a formula's sign, but is none.
bool looks_like_formula(std::string_view text) {
  text = trimmed(text);
  if (text.empty() || std::string_view("=+-@").find(text[0]) == std::string_view::npos) return false;
  double number = 0;
  const bool is_number =
      text.size() > 1 && text[1] >= '0' && text[1] <= '9' &&
      std::from_chars(text.data(), text.data() + text.size(), number).ptr == text.data() + text.size();
  return !is_number;
}

std::string csv_cell(const Json& value) {
  if (value.is_null() || value.is_binary()) return "";
  if (value.is_number() || value.is_boolean()) return value.dump();
  const std::string text = value.is_string() ? value.get<std::string>() : dumped(value);
  // All text is quoted, so that no spreadsheet splits it at a semicolon or a tab and finds a formula there.
  std::string cell = looks_like_formula(text) ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

void write_csv(AtomicFile& file, std::span<const Json> rows) {
  Json header = Json::object();
  for (const Json& row : rows) {
    for (const auto& [name, value] : row.items()) header[name] = name;
  }
  if (!rows.empty() && !rows[0].empty()) {  // The first row's last column, such as a prediction, stays last.
    const std::string last = std::prev(rows[0].end()).key();
    header.erase(last);
    header[last] = last;
  }
  const auto write_line = [&](const Json& row) {
    std::string line;
    for (const auto& [name, value] : header.items()) line += csv_cell(row.value(name, Json())) + ",";
    file.write(line.substr(0, line.size() - 1) + "\r\n");
  };
  file.write("\xEF\xBB\xBF");
  write_line(header);
  std::ranges::for_each(rows, write_line);
}

}  // namespace

void check_rows_file(const fs::path& file, std::span<const fs::path> inputs) {
  const std::string option = spell("output", file.string());
  if ((!is_csv_name(file) && !same_name(file.extension().string(), ".jsonl")) || fs::is_directory(file))
    throw InputError("{}: must be a file whose name ends in .jsonl or .csv", option);
  std::error_code ignored;
  if (std::ranges::any_of(inputs, [&](const fs::path& input) { return fs::equivalent(file, input, ignored); }))
    throw InputError("{}: is the data itself; choose another name", option);
  const fs::path folder = fs::absolute(file).parent_path();
  fs::create_directories(folder, ignored);
  if (!fs::is_directory(folder) || access(folder.c_str(), W_OK) != 0)
    throw InputError("{}: its folder can't be written to", option);
}

std::string json_line(Json row) { return dumped(std::move(row)) + "\n"; }

void write_rows(const fs::path& file, std::span<const Json> rows) {
  AtomicFile output(file);
  if (is_csv_name(file)) {
    write_csv(output, rows);
  } else {
    for (const Json& row : rows) output.write(json_line(row));
  }
  output.commit();
}

}  // namespace graft::data
