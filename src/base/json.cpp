#include "base/json.h"

#include "base/error.h"

namespace graft {

namespace {

// Python writes an infinite float as Infinity, which JSON lacks, and the configs of Mamba models have one. This spells
// it as transformers 5 does.
std::string with_infinity_spelt_out(std::string text) {
  constexpr std::string_view kBare = "Infinity", kSpelt = R"({"__float__": "Infinity"})";
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      in_string = !in_string;
    } else if (text[at] == '\\') {
      ++at;
    } else if (!in_string && text[at] == kBare[0] && std::string_view(text).substr(at).starts_with(kBare)) {
      text.replace(at, kBare.size(), kSpelt);
      at += kSpelt.size() - 1;
    }
  }
  return text;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view place) {
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] parse error at line ..."
    throw InputError("{}: not valid JSON: {}", place, what.substr(what.find("] ") + 2));
  }
}

Json read_json(const fs::path& path) { return parse_json(with_infinity_spelt_out(read_file(path)), path.string()); }

void write_json(const fs::path& path, const Json& value) { write_file(path, value.dump(2) + "\n"); }

}  // namespace graft
