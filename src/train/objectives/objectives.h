// The objectives that a run can choose.
#pragma once

#include "train/objectives/objective.h"
#include "train/objectives/settings.h"

namespace graft::train {

// `frozen` is the reference policy or the teacher. An objective that has neither ignores it.
std::shared_ptr<const Objective> make_objective(const SupervisedSettings& settings, const FrozenModel& frozen);
std::shared_ptr<const Objective> make_objective(const PairSettings& settings, const FrozenModel& frozen);
std::shared_ptr<const Objective> make_objective(const KtoSettings& settings, const FrozenModel& frozen);
std::shared_ptr<const Objective> make_objective(const DistillationSettings& settings, const FrozenModel& frozen);
std::shared_ptr<const Objective> make_objective(const GrpoSettings& settings, const FrozenModel& frozen);

// How many buffers of model::kLogitRows rows of logits distillation holds at its peak.
inline constexpr int64_t kDistillationLogitBuffers = 5;

}  // namespace graft::train
