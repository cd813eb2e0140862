#include "frontends/torchtune/dataset/source_rows.h"

#include <algorithm>
#include <cmath>
#include <regex>
#include <sstream>

#include "data/names.h"
#include "data/sources/data_files.h"
#include "data/sources/remote.h"
#include "data/sources/sources.h"
#include "hub/hub.h"

namespace graft::torchtune {
namespace {

using Paths = std::vector<fs::path>;

// One of the terms of "train[:10%]+test[5:]".
struct Slice {
  std::string split;
  std::optional<int64_t> from, to;
  bool percent = false;

  bool needs_count() const { return percent || from.value_or(0) < 0 || to.value_or(0) < 0; }

  int64_t row_of(int64_t bound, int64_t rows) const {
    // A tie rounds to the even row, as Python's round() does.
    if (percent) bound = std::llrint(static_cast<double>(bound * rows) / 100);
    return std::clamp<int64_t>(bound < 0 ? rows + bound : bound, 0, rows);
  }
};

std::vector<Slice> read_slices(const DataSource& source) {
  constexpr size_t kLongest = 200;
  const std::regex form(R"(\s*(\w+(?:\.\w+)*)(?:\[(?:(-?\d{1,12})(%)?)?:(?:(-?\d{1,12})(%)?)?\])?\s*)");
  std::vector<Slice> slices;
  std::istringstream terms(source.split + "+");
  for (std::string term; std::getline(terms, term, '+');) {
    std::smatch parts;
    const bool matches = term.size() < kLongest && std::regex_match(term, parts, form);
    const auto bound = [&](int group) {
      return parts[group].matched ? std::optional<int64_t>(std::stoll(parts[group])) : std::nullopt;
    };
    const Slice slice = matches ? Slice{parts[1], bound(2), bound(4), parts[3].matched || parts[5].matched} : Slice();
    if (!matches ||
        (slice.percent && std::max(std::abs(slice.from.value_or(0)), std::abs(slice.to.value_or(0))) > 100)) {
      throw InputError("{}.split is {:?}, but must be like train, train[:500] or train[:95%]", source.key,
                       source.split);
    }
    slices.push_back(slice);
  }
  return slices;
}

bool is_loader(const DataSource& source) { return data::is_one_of(source.source, {"json", "parquet", "arrow", "csv"}); }

// Returns the name of load_dataset's loader for this file, or "" if none reads it.
std::string_view loader_of(const fs::path& file) {
  const std::string extension = data::format_extension(file.string());
  if (data::is_one_of(extension, {".json", ".jsonl", ".ndjson"})) return "json";
  if (extension == ".parquet") return "parquet";
  if (extension == ".arrow") return "arrow";
  return extension == ".csv" ? "csv" : "";
}

// Returns the files of one split, going by the names of the files and their folders.
Paths files_in_split(const DataSource& source, const std::string& split, const Paths& files, const fs::path& root) {
  const data::Label wanted = data::label_of(split);
  const auto labelled = [&](data::Label label) {
    Paths chosen;
    std::ranges::copy_if(files, std::back_inserter(chosen), [&](const fs::path& file) {
      return data::label_of(file.lexically_relative(root).string()) == label;
    });
    return chosen;
  };
  Paths chosen = data::is_one_of(split, {"train", "validation", "test"}) ? labelled(wanted) : Paths();
  if (chosen.empty() && split == "train") chosen = labelled(data::Label::kNone);
  if (chosen.empty()) {
    throw InputError("{0}.split: no {1} file in {2} is of a split named {3}; name the files as {0}.data_files",
                     source.key, is_loader(source) ? source.source : "data", root.string(), split);
  }
  // In a repository, such folders are usually versions of the same rows, of which load_dataset takes one.
  if (!is_loader(source) && chosen.front().parent_path() != chosen.back().parent_path()) {
    throw InputError("{0}.source: {1} has that split in several folders; choose one as {0}.data_dir", source.key,
                     source.source);
  }
  return chosen;
}

Paths folder_files(const DataSource& source, const fs::path& folder) {
  if (!fs::is_directory(folder)) throw InputError("{}.data_dir: {} is not a folder", source.key, folder.string());
  std::vector<std::string> names;
  for (const fs::path& file : data::files_under(folder)) {
    const std::string_view loader = loader_of(file);
    if (is_loader(source) ? loader == source.source : !loader.empty()) names.push_back(file.lexically_relative(folder));
  }
  Paths files;
  for (const std::string& name : data::in_best_format(data::data_among(names))) files.push_back(folder / name);
  return files;
}

Paths files_of(const DataSource& source, const std::string& split) {
  if (data::is_one_of(source.source, {"text", "xml"})) {
    throw InputError("{}.source={} isn't supported; convert the data to JSON, Parquet, Arrow or CSV", source.key,
                     source.source);
  }
  if (is_loader(source) && source.data_dir.empty() && source.data_files.empty())
    throw InputError("{0}.source={1} needs {0}.data_files or {0}.data_dir", source.key, source.source);
  // An absolute path wins over the source: Kubeflow gives one even where the config names a data set on the hub.
  fs::path folder = source.data_dir;
  if (!is_loader(source) && folder.is_relative()) {
    const std::string revision = source.revision.empty() ? "" : "@" + source.revision;
    const fs::path inside = folder.empty() && source.name != "default" ? fs::path(source.name) : folder;
    folder = fs::is_directory(source.source) ? source.source : "hf://" + source.source + revision;
    if (!inside.empty()) folder /= inside;
  }
  if (!source.data_files.empty()) {
    if (!source.data_files.contains(split))
      throw InputError("{0}.split is {1}, but {0}.data_files has no such split", source.key, split);
    std::vector<std::string> named;
    for (const std::string& file : source.data_files.at(split))
      named.push_back(file.find("://") == std::string::npos ? (folder / file).string() : file);
    return data::find_files(named, data::Split::kTrain);
  }
  if (!folder.string().starts_with("hf://")) return files_in_split(source, split, folder_files(source, folder), folder);
  const Paths files = data::fetch_data(folder, split == "train" ? data::Split::kTrain : data::Split::kValidation);
  fs::path snapshot = files.front();
  while (snapshot.has_relative_path() && snapshot.parent_path().filename() != "snapshots")
    snapshot = snapshot.parent_path();
  return files_in_split(source, split, files, snapshot);
}

int64_t count_rows(const Paths& files, const data::ReadOptions& reading) {
  int64_t count = 0;
  for (const fs::path& file : files) {
    for (const auto reader = data::open_rows(file, reading, [](const data::Notice&) {}); reader->next();) ++count;
  }
  return count;
}

}  // namespace

void read_rows(const DataSource& source, const data::ReadOptions& reading, const std::function<void(data::Row)>& take) {
  bool has_rows = false;
  for (const Slice& slice : read_slices(source)) {
    const Paths files = files_of(source, slice.split);
    const int64_t count = slice.needs_count() ? count_rows(files, reading) : INT64_MAX;
    const int64_t begin = slice.row_of(slice.from.value_or(0), count);
    const int64_t end = slice.to ? slice.row_of(*slice.to, count) : count;
    int64_t index = 0;
    for (size_t file = 0; file < files.size() && index < end; ++file) {
      const auto reader = data::open_rows(files[file], reading);
      for (; index < end; ++index) {
        std::optional<data::Row> row = reader->next();
        if (!row) break;
        if (index < begin) continue;
        has_rows = true;
        take(*std::move(row));
      }
    }
  }
  if (!has_rows) throw InputError("{}: the split {} has no rows", source.key, source.split);
}

}  // namespace graft::torchtune
