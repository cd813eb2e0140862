// What makes a resumed run the same run. It is stored in every checkpoint.
#pragma once

#include "cli/train_options.h"

namespace graft::cli {

// Of the tokens and labels, so data may move or be saved another way, but not change.
std::string data_fingerprint(std::span<const data::Example> examples);

struct RunIdentity {
  std::string model, starting_adapter, data, validation;  // Fingerprints.
  int64_t steps = 0;
};

Json describe_run(TrainOptions& options, const RunIdentity& identity, const train::MemoryPlan& plan);

// Gives the options that the user left open, and that were worked out for the checkpoint's run, the same values.
void inherit_choices(TrainOptions& options, const train::Checkpoint& checkpoint);
train::FixedChoices inherited_plan(const TrainOptions& options, const std::optional<train::Checkpoint>& checkpoint);

// Throws an InputError that names whatever differs. Only the run's length may, with a warning.
void check_same_run(const Json& run, const train::Checkpoint& checkpoint);

}  // namespace graft::cli
