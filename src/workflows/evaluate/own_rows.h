// Finds a finished run's own rows again, and the model that it started from.
#pragma once

#include "workflows/fine_tune/training_data.h"
#include "workflows/inputs/tuned_model.h"

namespace graft::workflows {

// Reads the files that the run's run.yaml names, and splits them as the run did. Throws an InputError unless the rows
// have the fingerprint that a checkpoint recorded: held-out rows of a changed file may have been trained on, and a
// downloaded run.yaml may name any file.
data::Dataset own_rows(const TunedModel& tuned, data::Split split, int threads);

// Returns the date that the run's chat template wrote, if it wrote one. `tuned` above must have been loaded with it.
std::string date_of_run(const fs::path& run);
data::RowKind row_kind_of(const fs::path& run);
bool has_validation_rows(const fs::path& run);
bool trained_on_prompts_too(const fs::path& run);

// Calls `use` with the model before its tuning. Throws an InputError if that can't be loaded, or lacks some of the
// tuned model's tokens. For a fully tuned model, it first frees the tuned weights.
void with_base_model(TunedModel& tuned, const ops::Backend& backend,
                     const std::function<void(const model::Decoder& base)>& use);

// Whether the folder holds an adapter, or the result of full fine-tuning.
bool is_tuned_model(const fs::path& run);

// Throws an InputError if the run's base would have to be downloaded, or would take most of the memory. Work that the
// user didn't ask for by name mustn't cost that much.
void check_base_is_at_hand(const fs::path& run);

}  // namespace graft::workflows
