// Saves, finds and verifies a run's checkpoints.
#pragma once

#include <functional>
#include <optional>

#include "base/json.h"

namespace graft::train {

// The subfolder in which an export in place keeps the files that a run's or a checkpoint's folder held before.
inline constexpr const char* kAsTrainedFolder = "as-trained";

struct Checkpoint {
  fs::path folder;
  int64_t step = 0;
  Json state;
  Json files;  // Each file's name and its checksum.
};

// The folders `checkpoint-N` of a run. One is written aside, synced and renamed, so it is whole or it is absent;
// its checkpoint.json has the format's version, the state and a checksum of every other file.
class Checkpoints {
 public:
  static constexpr int kFormatVersion = 1;

  Checkpoints(fs::path run_folder, int64_t keep) : run_folder_(std::move(run_folder)), keep_(keep) {}

  // Older ones are removed only once the new one is safe, and never one to which someone has added files.
  void save(int64_t step, const Json& state, const std::function<void(const fs::path& folder)>& write_files) const;
  std::vector<int64_t> steps() const;  // Lists all that are there, whole or not, newest first.
  // Whether Graft wrote this one, even if it has been damaged since. Other trainers use the same names for theirs.
  bool is_ours(int64_t step) const;
  // Returns the newest that verifies, with a warning for each newer one that doesn't.
  std::optional<Checkpoint> newest() const;
  // Renames those after `step`, which didn't verify, so that they can't displace good ones. Removes any unfinished one.
  void set_aside_after(int64_t step) const;
  fs::path folder_of(int64_t step) const;

 private:
  fs::path run_folder_;
  int64_t keep_;
};

}  // namespace graft::train
