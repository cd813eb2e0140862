#include "text/own_files.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace graft::text {
namespace {

constexpr std::string_view kOtherReadFiles[] = {"generation_config.json", "original/tokenizer.model",
                                                "additional_chat_templates/tool_use.jinja"};

// The Hugging Face cache and git-annex name a file by its hash. A link to one is safe, since a stranger can't know the
// hash of a private file.
bool is_named_by_hash(const fs::path& file) {
  constexpr size_t kShortestHash = 32;
  size_t run = 0;
  for (const unsigned char letter : file.filename().string()) {
    run = std::isxdigit(letter) != 0 ? run + 1 : 0;
    if (run == kShortestHash) return true;
  }
  return false;
}

// People share one tokenizer between models by links, and a file with a tokenizer file's name is no secret.
bool is_shared_text_file(const fs::path& file, const fs::path& target) {
  const auto has_name = [&](std::string_view name) { return fs::path(name).filename() == target.filename(); };
  return file.filename() == target.filename() &&
         (std::ranges::any_of(kTextFiles, has_name) || std::ranges::any_of(kOtherReadFiles, has_name));
}

}  // namespace

bool is_own_file(const fs::path& folder, const fs::path& file) {
  const fs::path target = fs::canonical(file);
  const fs::path within = target.lexically_relative(fs::canonical(folder));
  // .git is excluded because .git/config may hold an access token.
  const bool is_inside = *within.begin() != ".." && *within.begin() != ".git";
  return is_inside || is_named_by_hash(target) || is_shared_text_file(file, target);
}

std::vector<fs::path> own_files(const fs::path& folder, bool recursive) {
  std::vector<fs::path> files;
  for (auto at = fs::recursive_directory_iterator(folder); at != fs::recursive_directory_iterator(); ++at) {
    const bool is_hidden = at->path().filename().string().starts_with('.');
    if (is_hidden || !recursive) at.disable_recursion_pending();
    if (std::error_code broken; is_hidden || !at->is_regular_file(broken)) continue;
    if (is_own_file(folder, at->path())) {
      files.push_back(at->path());
    } else {
      log::warn("{}: is a link out of its folder, so it is not copied", at->path().string());
    }
  }
  std::ranges::sort(files);
  return files;
}

void check_text_links(const fs::path& folder) {
  const auto check = [&](std::string_view name) {
    const fs::path file = folder / name;
    if (folder.empty() || !fs::exists(file) || is_own_file(folder, file)) return;
    throw InputError("{}: is a link out of its folder, to {}; if that is meant, put a copy in its place", file.string(),
                     fs::canonical(file).string());
  };
  std::ranges::for_each(kTextFiles, check);
  std::ranges::for_each(kOtherReadFiles, check);
}

}  // namespace graft::text
