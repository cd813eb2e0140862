#include "export/adapter_folders.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"

namespace graft::exporting {
namespace {

bool is_checkpoint(const fs::directory_entry& entry) {
  std::string name = entry.path().filename().string();
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name.find("checkpoint-") != std::string::npos && !name.starts_with('.') && !name.starts_with("damaged-") &&
         entry.is_directory();
}

}  // namespace

std::vector<int32_t> stop_tokens(const fs::path& folder) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    const Json settings = fs::exists(folder / name) ? read_json(folder / name) : Json();
    if (!settings.contains("eos_token_id")) continue;
    std::vector<int32_t> ids;
    for (const Json& id : settings["eos_token_id"]) {  // A number iterates as a list of one.
      if (id.is_number_integer()) ids.push_back(id.get<int32_t>());
    }
    std::ranges::sort(ids);
    return ids;
  }
  return {};
}

std::vector<fs::path> checkpoint_folders(const fs::path& run) {
  std::vector<fs::path> folders;
  for (const auto& entry : fs::directory_iterator(run)) {
    if (is_checkpoint(entry)) folders.push_back(entry.path());
  }
  std::ranges::sort(folders, {}, [](const fs::path& path) { return std::pair(path.native().size(), path); });
  return folders;
}

bool has_own_text(const fs::path& folder, const fs::path& base) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "added_tokens.json", "chat_template.jinja"}) {
    if (fs::exists(folder / name) && (!fs::exists(base / name) || read_file(folder / name) != read_file(base / name)))
      return true;
  }
  const std::vector<int32_t> stops = stop_tokens(folder);
  return !stops.empty() && stops != stop_tokens(base);
}

}  // namespace graft::exporting
