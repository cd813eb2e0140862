#include "export/published_files.h"

#include <algorithm>
#include <span>

#include "base/home_paths.h"
#include "base/json.h"
#include "base/log.h"
#include "text/own_files.h"

namespace graft::exporting {
namespace {

// clang-format off
constexpr const char* kDocuments[] = {
    "README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt", "USE_POLICY.md",
    "run.yaml", "added_tokens_info.json", "metrics.jsonl", "trainer_state.json"};
// clang-format on
constexpr const char* kProcessorFiles[] = {"preprocessor_config.json", "processor_config.json",
                                           "video_preprocessor_config.json"};

// Replaces each home folder that comes right after one of the characters `after`.
std::string with_tildes(std::string_view text, std::string_view after) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const bool starts_path = text[at] == '/' && at > 0 && after.find(text[at - 1]) != std::string_view::npos;
    const size_t length = starts_path ? home_folder_length(text.substr(at)) : 0;
    result += length > 0 ? '~' : text[at];
    at += std::max<size_t>(length, 1);
  }
  return result;
}

void hide_in_file(const fs::path& file, std::string_view after) {
  if (!fs::exists(file)) return;
  const std::string text = read_file(file);
  if (const std::string hidden = with_tildes(text, after); hidden != text) write_file(file, hidden);
}

// Older releases of transformers saved where the tokenizer's files were. Its tokens and template must stay as they are.
void drop_tokenizer_paths(const fs::path& file) {
  if (!fs::exists(file)) return;
  const Json config = read_json(file);
  Json kept = config;
  for (const auto& [key, value] : config.items()) {
    const bool names_path = key.ends_with("_file") || key.ends_with("name_or_path") || key == "cache_dir";
    if (names_path && value.is_string() && home_folder_length(value.get_ref<const std::string&>()) > 0) kept.erase(key);
  }
  if (kept.size() < config.size()) write_json(file, kept);
}

void copy_own_files(std::span<const char* const> names, const fs::path& from, const fs::path& to) {
  for (const char* name : names) {
    if (std::error_code broken; !fs::is_regular_file(from / name, broken)) continue;
    if (text::is_own_file(from, from / name)) {
      write_file(to / name, read_file(from / name));
    } else {
      log::warn("{}: is a link out of its folder, so it is not copied", (from / name).string());
    }
  }
}

}  // namespace

void copy_documents(const fs::path& from, const fs::path& to) { copy_own_files(kDocuments, from, to); }

void copy_processor_files(const fs::path& from, const fs::path& to) { copy_own_files(kProcessorFiles, from, to); }

void hide_home_folders(const fs::path& folder) {
  hide_in_file(folder / "README.md", " \t\n\"'`([<=:");
  // In settings files, only a path at the start of a value is changed. A path inside a prompt is the user's text.
  for (const char* name : {"adapter_config.json", "run.yaml", "trainer_state.json"}) hide_in_file(folder / name, "\"");
  drop_tokenizer_paths(folder / "tokenizer_config.json");
}

}  // namespace graft::exporting
