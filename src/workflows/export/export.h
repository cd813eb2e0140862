// Converts a run for transformers, vLLM or llama.cpp.
#pragma once

#include "export/vllm.h"
#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/tuned_model.h"
#include "workflows/report.h"
#include "workflows/stop.h"

namespace graft::workflows {

struct ExportSpec {
  ModelSpec model;
  DataSpec data;  // The rows that the export is checked on. Options that are unset take the run's values.
  Compute compute;
  std::string to;
  std::string output;
  bool in_place = false;
  bool merge = false;
  std::string dtype;
  std::string max_shard_size;

  Options options();
  // Throws an InputError for options that contradict each other.
  void check() const;
  const std::string& run_name() const { return model.adapter.empty() ? model.model : model.adapter; }
};

exporting::VllmRelease release_of(const std::string& target);

// Throws Interrupted if it is asked to stop. Nothing has then been written.
Report export_run(ExportSpec spec, const ListenForStop& listen_for_stop);

// Exports only the run's result, without its checkpoints, and replaces any files of the same names in the output
// folder. It also puts an empty file named `marker` there.
Report export_result(ExportSpec spec, const char* marker, const ListenForStop& listen_for_stop);

}  // namespace graft::workflows
