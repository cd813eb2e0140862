#include "train/checkpoints.h"

#include <algorithm>
#include <charconv>

#include "base/checksum.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/spelling.h"

namespace graft::train {
namespace {

constexpr std::string_view kPrefix = "checkpoint-";
constexpr const char* kManifest = "checkpoint.json";
constexpr const char* kUnfinished = ".unfinished-checkpoint";

std::string state_checksum(const Json& state) { return fmt::format("{:016x}", checksum(state.dump())); }

void verify(const Settings& manifest, const fs::path& folder) {
  if (manifest.get<std::string>("state_checksum") != state_checksum(manifest.json().value("state", Json()))) {
    throw InputError("{}: does not match its checksum", manifest.place());
  }
  manifest.require(manifest.has("files"), "files", "an object");
  const Settings files = manifest.nested("files");
  for (const auto& [name, expected] : files.json().items()) {
    const fs::path path = folder / name;
    if (name.starts_with('/') || name.find("..") != std::string::npos)
      throw InputError("{}: names a file outside its folder", manifest.place());
    if (expected != file_checksum(path)) throw InputError("{}: does not match its checksum", path.string());
  }
}

// Hidden files don't count: file managers and NFS leave them everywhere.
bool holds_only_listed_files(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kManifest)) return false;
  const Json manifest = Json::parse(read_file(folder / kManifest), nullptr, /*allow_exceptions=*/false);
  if (!manifest.contains("files")) return false;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    if (entry.is_directory() || name == kManifest || entry.path().filename().string().starts_with('.')) continue;
    if (!manifest["files"].contains(name)) return false;
  }
  return true;
}

}  // namespace

fs::path Checkpoints::folder_of(int64_t step) const { return run_folder_ / fmt::format("{}{}", kPrefix, step); }

std::vector<int64_t> Checkpoints::steps() const {
  std::vector<int64_t> found;
  if (!fs::is_directory(run_folder_)) return found;
  for (const auto& entry : fs::directory_iterator(run_folder_)) {
    const std::string name = entry.path().filename().string();
    int64_t step = 0;
    if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    if (step > 0 && name == folder_of(step).filename()) found.push_back(step);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

bool Checkpoints::is_ours(int64_t step) const {
  const fs::path folder = folder_of(step);
  if (!fs::is_directory(folder)) return false;
  // One of these names could be another trainer's too, and one may be what the damage took.
  const auto names = {kManifest, "optimizer.safetensors", "run.yaml"};
  const auto is_there = [&](const char* name) {
    return fs::exists(folder / name) || fs::exists(folder / kAsTrainedFolder / name);
  };
  return std::ranges::count_if(names, is_there) >= 2 || fs::is_empty(folder);
}

void Checkpoints::save(int64_t step, const Json& state, const std::function<void(const fs::path&)>& write_files) const {
  const fs::path unfinished = run_folder_ / kUnfinished;
  try {
    fs::create_directory(unfinished);
    write_files(unfinished);
    Json files = Json::object();
    for (const auto& entry : fs::recursive_directory_iterator(unfinished)) {
      if (entry.is_regular_file())
        files[entry.path().lexically_relative(unfinished).string()] = file_checksum(entry.path());
    }
    write_json(unfinished / kManifest, {{"format_version", kFormatVersion},
                                        {"state", state},
                                        {"state_checksum", state_checksum(state)},
                                        {"files", files}});
    rename_durably(unfinished, folder_of(step));
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(unfinished, ignored);
    throw Error(
        "the checkpoint of step {} wasn't saved: {}. Earlier checkpoints are intact, and {} continues from the "
        "newest",
        step, error.what(), spell("resume"));
  }
  const std::vector<int64_t> all = steps();
  for (size_t i = keep_; i < all.size(); ++i) {
    if (!holds_only_listed_files(folder_of(all[i]))) continue;
    fs::rename(folder_of(all[i]), unfinished);  // Then a kill can't leave half of it under its name.
    fs::remove_all(unfinished);
  }
}

std::optional<Checkpoint> Checkpoints::newest() const {
  for (const int64_t step : steps()) {
    const fs::path kept = folder_of(step) / kAsTrainedFolder;  // An export in place moves the files there.
    const fs::path folder = fs::is_directory(kept) ? kept : folder_of(step);
    int version = 0;
    try {
      const Settings manifest = Settings::read(folder / kManifest);
      version = manifest.get<int>("format_version");
      if (version > kFormatVersion)
        throw InputError("{}: is in format {}, from a newer Graft; resume with that", folder.string(), version);
      verify(manifest, folder);
      return Checkpoint{folder, step, manifest.json()["state"], manifest.json()["files"]};
    } catch (const InputError& error) {
      if (version > kFormatVersion) throw;
      log::warn("passing over a damaged checkpoint: {}", error.what());
    }
  }
  return std::nullopt;
}

void Checkpoints::set_aside_after(int64_t step) const {
  fs::remove_all(run_folder_ / kUnfinished);
  for (const int64_t later : steps()) {
    if (later <= step) break;
    fs::path aside = run_folder_ / ("damaged-" + folder_of(later).filename().string());
    while (fs::exists(aside)) aside += "+";
    fs::rename(folder_of(later), aside);
  }
}

}  // namespace graft::train
