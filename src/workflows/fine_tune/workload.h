// What a fine-tuning run's rows ask of the memory plan.
#pragma once

#include "workflows/fine_tune/spec.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// The most tokens of one sequence, with any completion that the model may sample. The spec's objective is resolved.
int64_t longest_sequence(const FineTuneSpec& spec, const data::Dataset& rows, const DataSurvey& survey);

// `plan` must have its models.
train::Workload workload_of(const FineTuneSpec& spec, const Plan& plan, const TrainingData& data,
                            const DataSurvey& training, const DataSurvey& validation);

}  // namespace graft::workflows
