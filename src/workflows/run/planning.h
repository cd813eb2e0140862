// The steps of planning that fine-tuning and pretraining share.
#pragma once

#include "hub/hub.h"
#include "workflows/inputs/model_text.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Finds the checkpoint to resume from, and throws an InputError if the output folder can't take the run. `load` may
// name another run's folder, to continue from if the output folder has no checkpoint.
Start find_start(const RunSpec& spec, const fs::path& load = {});

// Resolves a model's name without downloading its weights. If a local folder is missing, the error says what to do
// about a run.yaml that names it.
hub::ModelFolder find_base_model(const std::string& name);

// Checks that the model can be sharded over the ranks, and sets its auxiliary loss and its dropout rates for training.
// Rates that `spec` leaves unset are resolved there to the model's own.
void configure_for_training(model::Decoder& decoder, RunSpec& spec, parallel::Groups groups, bool trains_whole);

// Reads the tokenizer and config files that every save will write. The model must have its final vocabulary.
Files read_tokenizer_and_config(const ModelToTrain& model, const fs::path& model_folder, const ModelText& text);

// The settings that follow from the spec alone. plan_memory adds the micro-batch size and the recomputation.
train::TrainerSettings trainer_settings_of(const RunSpec& spec);

}  // namespace graft::workflows
