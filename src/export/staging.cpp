#include "export/staging.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/spelling.h"
#include "text/own_files.h"

namespace graft::exporting {
namespace {

// A volume's root has lost+found, and a killed export leaves its temporary folder.
bool is_debris(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename().string();
  return name == "lost+found" || name.starts_with(TemporaryFolder::kPrefix);
}

void require_vacant(const fs::path& destination) {
  if (!is_vacant(destination))
    throw InputError("{}: exists and is not an empty folder; choose another {}", destination.string(), spell("output"));
}

// A rename can't cross file systems, and an empty destination may be the root of one.
fs::path staging_place(const fs::path& destination, StagedFolder::IfOccupied if_occupied) {
  if (if_occupied == StagedFolder::IfOccupied::kRefuse) require_vacant(destination);
  fs::path place = is_vacant(destination) ? destination : destination.parent_path();
  while (!fs::exists(place)) place = place.parent_path();
  if (!fs::is_directory(place))
    throw InputError("{}: can't be created, since {} is a file", destination.string(), place.string());
  return place;
}

fs::path resolved(const fs::path& path) {
  const fs::path whole = fs::weakly_canonical(fs::absolute(path));
  return whole.has_filename() ? whole : whole.parent_path();
}

// The config file moves last. Loaders fail without it, so they never load a half-moved folder.
void move_files(const fs::path& from, const fs::path& to) {
  std::vector<fs::path> names;
  for (const auto& entry : fs::directory_iterator(from)) names.push_back(entry.path().filename());
  std::ranges::partition(names,
                         [](const fs::path& name) { return name != "config.json" && name != "adapter_config.json"; });
  for (const fs::path& name : names) {
    if (fs::is_directory(from / name) && fs::is_directory(to / name)) {
      move_files(from / name, to / name);
    } else {
      rename_durably(from / name, to / name);
    }
  }
}

// Hard links take no space, but not every file system has them.
void link_files(const fs::path& adapter, const fs::path& from, const fs::path& to) {
  fs::create_directory(to);
  for (const auto& entry : fs::directory_iterator(from)) {
    const fs::path name = entry.path().filename();
    if (name == "additional_chat_templates" && from == adapter && entry.is_directory())
      link_files(adapter, entry.path(), to / name);
    if (!entry.is_regular_file()) continue;
    if (!text::is_own_file(adapter, entry.path())) {
      fs::create_symlink(fs::canonical(entry.path()), to / name);
      continue;
    }
    std::error_code failed;
    fs::create_hard_link(fs::canonical(entry.path()), to / name, failed);
    if (failed) write_file(to / name, MappedFile(entry.path()).bytes());
  }
}

}  // namespace

bool is_vacant(const fs::path& path) {
  return !fs::exists(path) || (fs::is_directory(path) && std::ranges::all_of(fs::directory_iterator(path), is_debris));
}

StagedFolder::StagedFolder(const fs::path& destination, IfOccupied if_occupied)
    : destination_(resolved(destination)),
      if_occupied_(if_occupied),
      temporary_(staging_place(destination_, if_occupied)) {
  fs::create_directory(path());
}

void StagedFolder::commit() const {
  if (if_occupied_ == IfOccupied::kReplace && !is_vacant(destination_))
    rename_durably(destination_, temporary_.path() / "old");
  if (if_occupied_ == IfOccupied::kOverwrite) {
    // After a crash from here on, a mix of old and new files must not load.
    for (const char* name : {"config.json", "adapter_config.json"}) {
      if (fs::exists(path() / name)) fs::remove(destination_ / name);
    }
  } else {
    require_vacant(destination_);
  }
  if (fs::exists(destination_)) return move_files(path(), destination_);
  fs::create_directories(destination_.parent_path());
  rename_durably(path(), destination_);
}

fs::path StagedAdapters::stage(const fs::path& folder) {
  if (fs::exists(folder / train::kAsTrainedFolder)) {
    throw InputError("{}: holds an earlier adapter, which another export in place would overwrite; move it away",
                     (folder / train::kAsTrainedFolder).string());
  }
  const fs::path& temporary = temporaries_.emplace_back(folder).path();
  link_files(folder, folder, temporary / "old");
  fs::create_directory(temporary / "new");
  return temporary / "new";
}

void StagedAdapters::commit() const {
  for (const TemporaryFolder& temporary : temporaries_) {
    const fs::path folder = temporary.path().parent_path();
    rename_durably(temporary.path() / "old", folder / train::kAsTrainedFolder);
    // After a crash from here on, the new weights must not load with the old scale.
    fs::remove(folder / "adapter_config.json");
    move_files(temporary.path() / "new", folder);
  }
}

}  // namespace graft::exporting
