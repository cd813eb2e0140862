#include "data/sources/data_files.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "hub/hub.h"

namespace graft::data {
namespace {

// If a data set has the same rows in several formats, the one that comes first here is read.
constexpr auto kReadExtensions = std::to_array<std::string_view>(
    {".parquet", ".jsonl", ".ndjson", ".json", ".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".txt"});
constexpr auto kUnreadExtensions = std::to_array<std::string_view>({".xls", ".ods", ".zip", ".bz2", ".xz"});

std::string lowered(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

fs::path unpacked_name(fs::path path) {
  const std::string extension = lowered(path.extension());
  return extension == ".gz" || extension == ".zst" || extension == ".zstd" ? path.replace_extension() : path;
}

// Returns the format's place in the order of preference. A format that can't be read comes last.
size_t format_rank(std::string_view path) {
  return std::ranges::find(kReadExtensions, format_extension(path)) - kReadExtensions.begin();
}

bool is_plain_text(const std::string& path) { return format_extension(path) == ".txt"; }

bool is_note_or_list(const std::string& path) {
  static const std::set<std::string> kNames = {
      "about",   "authors",     "changelog", "changes", "checksums", "citation", "classes",    "copying",
      "credits", "description", "info",      "labels",  "licence",   "license",  "log",        "manifest",
      "md5sums", "merges",      "note",      "notes",   "notice",    "readme",   "sha256sums", "source",
      "sources", "todo",        "urls",      "version", "vocab"};
  return is_plain_text(path) && kNames.contains(lowered(unpacked_name(path).stem()));
}

// Returns the name that copies share: "train" for "csv/train.csv.gz" and for "data/train-00000-of-00002.parquet".
std::string name_without_format(const std::string& path) {
  fs::path file = unpacked_name(path);
  if (const std::string extension = lowered(file.extension()); extension == ".bz2" || extension == ".xz") {
    file.replace_extension();
  }
  fs::path name;
  for (const fs::path& folder : file.parent_path()) {
    if (folder != "data" && !has_data_extension("rows." + folder.string())) name /= folder;
  }
  const std::string split = split_of_shard(file.filename().string());
  return name / (split.empty() ? file.stem().string() : split);
}

bool is_auxiliary_file(const fs::path& path) {
  static const std::set<std::string> kNames = {
      "config.json", "croissant.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json",
      "license.txt", "metadata.json",  "readme.txt",        "requirements.txt",  "state.json"};
  const std::string name = lowered(path.filename());
  // `datasets` leaves cache-*.arrow after a map or a shuffle, and Excel keeps a ~$ lock file beside an open workbook.
  if ((name.starts_with("cache-") && name.ends_with(".arrow")) || name.starts_with("~$")) return true;
  return kNames.contains(name) || std::ranges::any_of(path, [](const fs::path& part) {
           return part.string().starts_with('.') || part.string().starts_with("__");
         });
}

}  // namespace

std::string format_extension(std::string_view path) { return lowered(unpacked_name(path).extension()); }

bool has_data_extension(std::string_view path) { return format_rank(path) < kReadExtensions.size(); }

std::vector<std::string> data_among(const std::vector<std::string>& paths) {
  std::vector<std::string> data;
  std::ranges::copy_if(paths, std::back_inserter(data),
                       [](const std::string& path) { return has_data_extension(path) && !is_auxiliary_file(path); });
  if (!std::ranges::all_of(data, is_plain_text)) std::erase_if(data, is_note_or_list);
  return data;
}

std::vector<std::string> in_best_format(const std::vector<std::string>& paths) {
  std::map<std::string, size_t> best_ranks;
  for (const std::string& path : paths) {
    size_t& best = best_ranks.try_emplace(name_without_format(path), SIZE_MAX).first->second;
    best = std::min(best, format_rank(path));
  }
  const std::set<std::string> all(paths.begin(), paths.end());
  std::vector<std::string> kept;
  for (const std::string& path : paths) {
    const std::string unpacked = unpacked_name(path);
    const bool is_best = format_rank(path) == best_ranks.at(name_without_format(path));
    if (is_best && (unpacked == path || !all.contains(unpacked))) kept.push_back(path);
  }
  return kept;
}

void refuse_unreadable_data(const std::vector<std::string>& paths, Split split, std::string_view place) {
  std::vector<std::string> candidates = data_among(paths);
  std::ranges::copy_if(paths, std::back_inserter(candidates), [](const std::string& path) {
    return std::ranges::count(kUnreadExtensions, format_extension(path)) > 0 && !is_auxiliary_file(path);
  });
  const std::vector<std::string> of_split = paths_for(split, candidates, place);
  std::vector<std::string> unreadable = in_best_format(of_split.empty() ? candidates : of_split);
  std::erase_if(unreadable, has_data_extension);
  if (unreadable.empty()) return;
  throw InputError(
      "{0}: the format of {1} is not supported; unpack or convert it, or name the files to read, as in '{0}/**/*{2}'",
      place, hub::a_few(unreadable), fs::path(candidates.front()).extension().string());
}

}  // namespace graft::data
