// Samples completions from the model that is being trained, through the serving engine's continuous batching.
#pragma once

#include "infer/generator.h"
#include "train/trainer.h"

namespace graft::workflows {

struct SamplingSettings {
  infer::Sampling sampling;
  std::vector<int32_t> stops;
  int64_t max_completion_length = 0;
  int64_t max_length = 0;  // Of a prompt and its completion.
  int64_t cache_bytes = 0;
};

struct Completion {
  std::vector<int32_t> ids;  // The last is the stop token, unless it is truncated.
  bool is_truncated = false;
  double log_probability = 0;
};

class CompletionSampler {
 public:
  explicit CompletionSampler(SamplingSettings settings) : settings_(std::move(settings)) {}

  // Returns `count` completions of each prompt, in order. Every rank calls it, takes its share of the prompts, and gets
  // all the completions. Completion j of prompt i draws with derive(keys[i], j), whichever rank makes it.
  std::vector<Completion> sample(const train::Trainer& trainer, const std::vector<data::Example>& prompts,
                                 const std::vector<uint64_t>& keys, int64_t count);

 private:
  std::vector<infer::Reply> generate(const train::Trainer& trainer, std::vector<infer::Request> requests);

  SamplingSettings settings_;
  std::optional<infer::Model> model_;  // It is kept for its cache, whose pages would otherwise be faulted in anew.
};

// The mean, least and greatest lengths, the share that is truncated, and an estimate of a token's entropy.
train::Metrics completion_metrics(const std::vector<Completion>& completions);

// Returns the prompt followed by the completion, which is trained.
data::Example answered(const data::Example& prompt, const Completion& completion);

}  // namespace graft::workflows
