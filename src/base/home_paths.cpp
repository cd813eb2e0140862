#include "base/home_paths.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <string_view>

namespace graft {
namespace {

bool is_in_file_name(char letter) {
  const auto byte = static_cast<unsigned char>(letter);
  return std::isalnum(byte) != 0 || byte >= 0x80 || std::string_view("._-@").find(letter) != std::string_view::npos;
}

}  // namespace

size_t home_folder_length(std::string_view text) {
  const char* variable = std::getenv("HOME");
  std::string_view own_home = variable != nullptr ? variable : "";
  while (own_home.ends_with('/')) own_home.remove_suffix(1);
  for (const std::string_view home : {own_home, std::string_view("/root")}) {
    if (!home.empty() && text.starts_with(home) && (text.size() == home.size() || !is_in_file_name(text[home.size()])))
      return home.size();
  }
  for (const std::string_view homes : {"/home/", "/Users/"}) {
    if (text.starts_with(homes))
      return std::find_if_not(text.begin() + homes.size(), text.end(), is_in_file_name) - text.begin();
  }
  return 0;
}

std::string without_home_folders(const std::string& text) {
  std::string shown;
  for (size_t at = 0; at < text.size();) {
    const bool starts_path = text[at] == '/' && (at == 0 || !is_in_file_name(text[at - 1]));
    const size_t length = starts_path ? home_folder_length(std::string_view(text).substr(at)) : 0;
    shown += length > 0 ? '~' : text[at];
    at += std::max<size_t>(length, 1);
  }
  return shown;
}

std::string public_model_name(const std::string& name) {
  const std::filesystem::path path = name;
  if (!path.is_absolute()) return name;
  // The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
  constexpr std::string_view kCached = "models--";
  std::string repository = path.parent_path().parent_path().filename().string();
  if (path.parent_path().filename() != "snapshots" || !repository.starts_with(kCached))
    return std::filesystem::path(without_home_folders(name)).filename().string();
  repository.erase(0, kCached.size());
  if (const size_t dashes = repository.find("--"); dashes != std::string::npos) repository.replace(dashes, 2, "/");
  return repository;
}

}  // namespace graft
