// A run's output_dir. No result in it, and no file that `tune` didn't write, is ever replaced or deleted.
#pragma once

#include <functional>
#include <set>

#include "frontends/torchtune/config/recipe.h"

namespace graft::torchtune {

fs::path epoch_folder(const Recipe& recipe, int64_t epoch);
fs::path state_folder(const Recipe& recipe);

class OutputFolder {
 public:
  // Changes nothing. Throws an InputError if the folder holds anything that this run doesn't continue.
  explicit OutputFolder(const Recipe& recipe);

  // Whether the run continues an earlier one: because the config says so, or because the same command began a run here
  // and didn't finish it, which is what a restarted pod finds.
  bool resumes() const { return resumes_; }

  // `run` describes the options, the model and the data, and `epochs_done` is the number of epochs that the checkpoint,
  // if there is one, has finished. Throws an InputError if the epochs here are of another run.
  void identify_run(Json run, std::optional<int64_t> epochs_done);

  // Whether an earlier attempt at this very run already saved that epoch, and was stopped before it saved its state.
  bool has_saved(int64_t epoch) const { return is_same_run_ && epochs_found_.contains(epoch); }

  // The rest is for the first rank, once it holds the lock on the state's folder.
  void remove_unfinished_epoch() const;  // A killed run may have left one.
  // Records the run, and renames the epochs that are newer than its checkpoint and that it won't reproduce.
  void open() const;
  // `write` is handed an empty folder, which then becomes the epoch's.
  void save(int64_t epoch, const std::function<void(const fs::path&)>& write) const;

 private:
  void check_config_file() const;

  const Recipe& recipe_;
  std::set<int64_t> epochs_found_;
  Json earlier_;  // What the last start recorded; null if nothing did.
  Json record_;
  bool resumes_ = false;
  bool is_same_run_ = false;
  int64_t epochs_done_ = 0;
};

}  // namespace graft::torchtune
