// Measures an export against the run that it was made from, before it is put in place.
#pragma once

#include "export/fidelity.h"
#include "workflows/export/export.h"

namespace graft::workflows {

// Returns a sample of the spec's data, or else of the run's own. It is empty if the run's can no longer be read.
std::vector<data::Example> rows_to_check(const ExportSpec& spec, const TunedModel& tuned);

// Returns the report's part about the measurement. Throws an InputError if the export loses what the adapter gained,
// unless the user chose its dtype.
Report check_export(const ExportSpec& spec, const TunedModel& tuned, const std::vector<data::Example>& rows,
                    const exporting::Comparison& comparison);

}  // namespace graft::workflows
