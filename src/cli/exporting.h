// What `graft export` and `graft train --export` share.
#pragma once

#include "cli/data_options.h"
#include "cli/tuned_model.h"
#include "export/vllm.h"

namespace graft::cli {

struct ExportOptions {
  ModelOptions model;
  DataOptions input;  // The rows that the export is checked on. Those that are unset are the run's.
  Compute compute;
  std::string to;
  std::string output;
  bool in_place = false;
  bool merge = false;
  std::string dtype;
  std::string max_shard_size;

  const std::string& run_name() const { return model.adapter.empty() ? model.model : model.adapter; }
};

struct ExportReport {
  Json json;
  std::string text;
};

exporting::VllmRelease release_of(const std::string& target);

ExportReport export_run(ExportOptions options);

// Without the checkpoints, and over any files of the same names at the output. That gains an empty file named `marker`.
ExportReport export_result(ExportOptions options, const char* marker);

}  // namespace graft::cli
