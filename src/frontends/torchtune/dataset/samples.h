// A recipe's data sets, tokenised, with torchtune's sampler.
#pragma once

#include "frontends/torchtune/config/recipe.h"
#include "workflows/fine_tune/training_data.h"

namespace graft::torchtune {

// `vocabulary` is the model's. Throws an InputError for the first bad row, and for a step with nothing to learn.
workflows::TrainingData load_training_data(const Recipe& recipe, int64_t vocabulary, int64_t data_ranks, int threads);

}  // namespace graft::torchtune
