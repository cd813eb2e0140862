// Measures an export against the run that it was made from, before it is put in place.
#pragma once

#include "cli/exporting.h"
#include "export/fidelity.h"

namespace graft::cli {

// A sample of the rows of --data, or else of the run's own data. Empty if the run's can no longer be read.
std::vector<data::Example> rows_to_check(const ExportOptions& options, const TunedModel& tuned);

// Returns the report's part about the measurement. Throws an InputError if the export loses what the adapter gained,
// unless --dtype asked for its type.
ExportReport check_export(const ExportOptions& options, const TunedModel& tuned, const std::vector<data::Example>& rows,
                          const exporting::Comparison& comparison);

}  // namespace graft::cli
