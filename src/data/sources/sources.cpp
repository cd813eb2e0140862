#include "data/sources/sources.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <cctype>
#include <memory>

#include "base/error.h"
#include "base/log.h"
#include "base/spelling.h"
#include "data/sources/data_card.h"
#include "data/sources/data_files.h"
#include "data/sources/remote.h"

namespace graft::data {
namespace {

using Paths = std::vector<fs::path>;

bool is_pattern(std::string_view source) { return source.find_first_of("*?[{") != std::string_view::npos; }

// Returns a phrase that names the files in `used`, and the others in `all`. Both lists are in the same order.
std::string left_out(const std::vector<std::string>& all, const std::vector<std::string>& used) {
  std::vector<std::string> others;
  auto next_used = used.begin();
  for (const std::string& name : all) {
    if (next_used != used.end() && name == *next_used) {
      ++next_used;
    } else {
      others.push_back(name);
    }
  }
  return fmt::format("reading {} and leaving out {}", hub::a_few(used), hub::a_few(others));
}

std::vector<std::string> chosen_by_name(const fs::path& folder, const std::vector<std::string>& names, Split split) {
  const std::vector<std::string> data = data_among(names);
  if (data.empty()) {
    throw InputError("{}: has no data files ({}). It holds {}", folder.string(), kDataFormats, hub::a_few(names));
  }
  refuse_unreadable_data(names, split, folder.string());

  std::vector<std::string> split_files = paths_for(split, data, folder.string());
  if (split_files.empty()) split_files = data;
  if (split_files.size() < data.size()) {
    log::info("{}: files are named by split, so {}", folder.string(), left_out(data, split_files));
  }
  std::vector<std::string> used = in_best_format(split_files);
  if (used.size() < split_files.size()) {
    log::info("{}: some files are named as copies in another format, so {}; name the files to read them all",
              folder.string(), left_out(split_files, used));
  }
  return used;
}

Paths folder_files(const fs::path& folder, Split split) {
  std::vector<std::string> names;
  for (const fs::path& file : files_under(folder)) names.push_back(file.lexically_relative(folder).string());
  std::vector<std::string> used;
  if (fs::is_regular_file(folder / kDataCard)) {
    used = card_files(read_file(folder / kDataCard), names, split, folder.string());
  }
  if (used.empty()) {
    used = chosen_by_name(folder, names, split);
  } else {
    log::info("{}: reading what its {} lists: {}", folder.string(), kDataCard, hub::a_few(used));
  }
  Paths files;
  for (const std::string& name : used) files.push_back(folder / name);
  return files;
}

Paths shell_matches(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> guard(&found, globfree);
  if (glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

// Expands a pattern as glob(3) does, and also `**` for any depth of folders.
Paths matches(const std::string& pattern) {
  const size_t stars = pattern.find("**");
  if (stars == std::string::npos) return shell_matches(pattern);
  const size_t start = pattern.rfind('/', stars) + 1;  // 0 if there is no slash.
  const std::string rest = pattern.substr(start);
  const std::string at_top = rest.starts_with("**/") ? rest.substr(3) : rest;
  Paths files;
  for (const fs::path& folder : shell_matches(start == 0 ? "./" : pattern.substr(0, start))) {
    for (const fs::path& file : files_under(folder)) {
      const fs::path name = file.lexically_relative(folder);
      if (fnmatch(rest.c_str(), name.c_str(), 0) == 0 || fnmatch(at_top.c_str(), name.c_str(), FNM_PATHNAME) == 0) {
        files.push_back(file);
      }
    }
  }
  return files;
}

Paths local_files(const fs::path& path, Split split) {
  return fs::is_directory(path) ? folder_files(path, split) : Paths{path};
}

Paths source_files(const std::string& source, Split split) {
  if (source.starts_with("hf://") || source.starts_with("s3://")) return fetch_data(source, split);
  if (const size_t scheme = source.find("://"); scheme != std::string::npos) {
    // The rest of an address may hold a password or a signature.
    throw InputError("{}:// addresses are not supported for data; download the files and give their path",
                     source.substr(0, scheme));
  }
  std::error_code ignored;
  if (fs::exists(source, ignored)) return local_files(source, split);
  Paths files;
  for (const fs::path& match : matches(source)) {
    std::ranges::move(local_files(match, split), std::back_inserter(files));
  }
  if (!files.empty()) return files;
  if (is_pattern(source)) throw InputError("{}: no file matches this pattern", source);
  throw InputError("{}: no such file or folder (a data set on the hub is written hf://owner/name)", source);
}

}  // namespace

Paths files_under(const fs::path& folder) {
  Paths files;
  for (auto at = fs::recursive_directory_iterator(folder, fs::directory_options::follow_directory_symlink);
       at != fs::recursive_directory_iterator(); ++at) {
    if (at->path().filename().string().starts_with('.')) {
      at.disable_recursion_pending();
    } else if (!at->is_directory()) {
      files.push_back(at->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> find_files(const std::vector<std::string>& sources, Split split) {
  if (sources.empty())
    throw InputError("no data was given; name a file, a folder or an hf:// or s3:// address with {}", spell("data"));
  Paths files;
  for (const std::string& source : sources) {
    try {
      std::ranges::move(source_files(source, split), std::back_inserter(files));
    } catch (const fs::filesystem_error& error) {
      throw InputError("{}: can't be read: {}", source, error.code().message());
    }
  }
  return files;
}

}  // namespace graft::data
