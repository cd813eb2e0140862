// The export that a fine-tuning run may end with.
#pragma once

#include "export/source.h"
#include "workflows/report.h"
#include "workflows/stop.h"

namespace graft::workflows {

std::vector<std::string> train_export_targets();

// Throws an InputError if `target` couldn't take what this run will save, or its folder is in the way. Writes nothing.
void check_train_export(const std::string& target, const exporting::Source& source, const fs::path& run_folder);

// Exports a finished run's result to a folder inside it, and adds that folder to the run's report. Call it once the
// run's plan is destroyed, so that the export has the memory to itself.
void export_finished_run(const std::string& target, const fs::path& run_folder, const ListenForStop& listen_for_stop,
                         Report& run_report);

}  // namespace graft::workflows
