#include "base/json.h"

#include "base/error.h"

namespace graft {

Json parse_json(std::string_view text, std::string_view place) {
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] parse error at line ..."
    throw InputError("{}: not valid JSON: {}", place, what.substr(what.find("] ") + 2));
  }
}

Json read_json(const fs::path& path) { return parse_json(read_file(path), path.string()); }

void write_json(const fs::path& path, const Json& value) { write_file(path, value.dump(2) + "\n"); }

}  // namespace graft
