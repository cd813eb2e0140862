// What `graft export` and `graft train --export` share.
#pragma once

#include "cli/tuned_model.h"
#include "export/source.h"

namespace graft::cli {

struct ExportOptions {
  ModelOptions model;
  Compute compute;
  std::string to;
  std::string output;
  bool in_place = false;
  bool merge = false;
  std::string dtype;
  std::string max_shard_size;
};

struct ExportReport {
  Json json;
  std::string text;
};

ExportReport export_run(ExportOptions options);

// The values of `train --export`.
std::vector<std::string> train_export_targets();

// Throws an InputError if `target` couldn't take what this run will save, or its folder is in the way. Writes nothing.
void check_train_export(const std::string& target, const exporting::Source& source, const fs::path& run_folder);

// Exports a finished run's result to a folder inside it, and returns that folder.
fs::path export_finished_run(const std::string& target, const fs::path& run_folder);

}  // namespace graft::cli
