// Loads the model of a pretraining run, or describes a new one.
#pragma once

#include "workflows/pretrain/spec.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

struct PretrainingModel {
  ModelToTrain trained;
  Files tokenizer_and_config;
  std::string fingerprint;
  model::Documents documents;  // Says where a sample's documents end, for positions and attention.
};

// Resolves in `spec` the revisions of the model and the tokenizer, the sequence length and the end-of-document token.
PretrainingModel load_for_pretraining(PretrainSpec& spec, parallel::Groups groups);

}  // namespace graft::workflows
