// An input is a table or a text, under a name that gives its extension.
#include "data/readers/rows.h"
#include "fuzz/target.h"

namespace graft::fuzz {
namespace {

std::string as_utf16(std::u16string_view text) {
  return {reinterpret_cast<const char*>(text.data()), text.size() * sizeof(char16_t)};
}

void read_every_row(const fs::path& file, size_t bytes) {
  const auto wants = [](std::string_view name) { return name == "q" || name == "a" || name == "text"; };
  const std::unique_ptr<data::RowReader> reader = data::open_rows(file, {.is_known = wants});
  for (size_t rows = 0;; ++rows) {
    require(rows <= bytes, "the reader comes to an end");
    try {
      const std::optional<data::Row> row = reader->next();
      if (!row) return;
      require(row->columns.is_object() && !row->place.empty(), "a row is an object with a place");
      row->columns.dump();  // It throws unless all is UTF-8.
    } catch (const data::BadRow& error) {
      require(std::string_view(error.what()).starts_with(file.string()), "a bad row names its file");
    }
  }
}

}  // namespace

Target csv(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    for (const fs::path& file : put_files(scratch, bytes, {"t.csv", "t.tsv", "t.txt", "t"}))
      read_every_row(file, bytes.size());
  };
  return {run,
          {"t.csv\nq,a\n1,\"x,\"\"y\"\"\r\nz\"\n\n,\nq,a\n\"open,2\n3\n4,5,6\n",
           "t.csv\n\xEF\xBB\xBFsep=;\r\nA title\r\n\r\n# note\r\nid; q; a;\r\n1; \"é\"; x;\r\n",
           "t.tsv\nq\ta\n\"so\" it is\t1\n2\t3\r", "t.csv\nq|a\ncafé|€ “x”\n",
           "t.csv\n" + as_utf16(u"\uFEFFq\ta\r\né\t🙂\r\n"), "t.txt\none\n\n two\r\n", "t\ntext\nalone\n",
           "t\n{\"q\": \"1\", \"a\": [2, {\"b\": null}]}\n{\"q\": 3\n", "t.txt\n[{\"q\": \"\\u00e9\"},\n{\"a\": 1e3}]"},
          {"q", "a", "text", "\"", "\"\"", ",", ", ", ";", "\t", "|", "\r", "\r\n", "sep=", "#", "\xEF\xBB\xBF",
           "\xFF\xFE", "\xFE\xFF", "\xC2\xA0", "\xE9"}};
}

}  // namespace graft::fuzz
