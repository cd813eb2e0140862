// Loads the model of a fine-tuning run, and gives it its adapter and its new tokens.
#pragma once

#include "hub/hub.h"
#include "workflows/fine_tune/spec.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

struct LoadedModel {
  ModelToTrain trained;
  hub::ModelFolder base;
  ModelText text;
  int64_t base_vocabulary = 0;
  std::string base_fingerprint;
  std::string starting_adapter_checksum;  // Empty without a starting adapter.
};

// Resolves in `spec` the model's revision, the method, the adapter's options and the chat template.
LoadedModel load_for_fine_tuning(FineTuneSpec& spec, parallel::Groups groups);

// The embedding row of a token that pretraining never reached is like those of all the other unused tokens, so no
// adapter can make the model write it. If the data teaches such a token, as it does a base model's <|im_end|>, this
// makes its rows train. It also trains the rows of unlearned special tokens that occur only in prompts, because the
// model could not otherwise tell them from the taught token.
void train_unlearned_tokens(LoadedModel& model, const DataSurvey& training, const FineTuneSpec& spec,
                            const Start& start);

}  // namespace graft::workflows
