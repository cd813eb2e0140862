// A run's identity: the options, model and data that a resumed run must have too. Every checkpoint stores it.
#pragma once

#include "train/checkpoints.h"
#include "workflows/run/spec.h"

namespace graft::workflows {

// `fingerprints` has a checksum for each input, under a name that messages use: "model", "training data".
Json identify_run(std::string_view command, const Options& options, const Json& fingerprints, int64_t steps);

// Returns the options that affect the result, as the checkpoint's run had them. Throws an InputError if that run was
// another command's.
const Json& earlier_settings(std::string_view command, const train::Checkpoint& checkpoint);

// Throws an InputError that names whatever differs from the checkpoint's run, apart from the number of steps.
void check_same_run(const Json& run, const train::Checkpoint& checkpoint, const Wording& wording);

}  // namespace graft::workflows
