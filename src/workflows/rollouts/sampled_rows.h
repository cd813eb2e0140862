// Row sources whose answers the model writes as it trains.
#pragma once

#include "workflows/fine_tune/spec.h"
#include "workflows/rollouts/completion_sampler.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Each of these fills in the sampling functions of `rows`, whose other functions give the data's own rows.

// For distillation: a row that is only a prompt gets one completion.
void answer_prompts(RowSource& rows, const SamplingSettings& sampling, int64_t seed);

// For GRPO: each prompt gets a group of completions, with their advantages. It loads the rewards, and throws an
// InputError if one can't be loaded, or has nothing to compare a row's completions with.
void reward_completions(RowSource& rows, const SamplingSettings& sampling, const FineTuneSpec& spec,
                        std::shared_ptr<const TrainingData> data, const text::Tokenizer& tokenizer, int64_t steps,
                        const parallel::Group& all);

}  // namespace graft::workflows
