// What a torchtune recipe does beside training. The arguments must outlive the observers.
#pragma once

#include "frontends/torchtune/epoch_folder.h"
#include "frontends/torchtune/output_folder.h"
#include "workflows/run/observer.h"
#include "workflows/run/plan.h"

namespace graft::torchtune {

// Saves an epoch_N folder after each epoch, and before the first step checks that the disk has room for them all.
// Every rank needs one. Make it before the plan is executed, since it measures the unsharded model.
workflows::Observer epoch_saver(const Recipe& recipe, workflows::Plan& plan, const OutputFolder& output,
                                const EpochWriter& writer, int64_t steps_per_epoch, const parallel::Group& all);

// Writes the lines of the recipe's metric logger. Only rank 0 has one.
workflows::Observer metric_logger(const Recipe& recipe, const workflows::Plan& plan, int64_t steps_per_epoch,
                                  int64_t ranks);

}  // namespace graft::torchtune
