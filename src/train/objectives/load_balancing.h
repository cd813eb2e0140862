// The auxiliary loss that spreads tokens evenly over a mixture's experts. It is added to any objective.
#pragma once

#include "model/mixers/router.h"
#include "train/step.h"

namespace graft::train {

// Takes the first pass that model::Routing describes, and returns the auxiliary loss. Batches that are then trained
// with `routing` get `gradient_scale` times its gradient.
Tensor balance_load(const Step& step, const model::Schedule& schedule, const parallel::Group& data,
                    double gradient_scale, model::Routing& routing);

}  // namespace graft::train
