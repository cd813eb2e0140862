// What is asked of the engine, and what comes back. It speaks token ids, and this header needs no LibTorch.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/token_mask.h"

namespace graft::infer {

// An adapter's files as they were when they were checked. A request keeps the version that it began with.
struct AdapterVersion {
  std::string name;
  fs::path folder;
  uint64_t fingerprint = 0;  // A hash of its weights and settings. It is never 0, which stands for the base.
  int64_t vocabulary = 0;    // This includes its new tokens.
};

// These apply in vLLM's order: the bias, the penalties, the temperature, min_p, top_k, top_p.
struct Sampling {
  double temperature = 0;  // 0 is greedy.
  int64_t top_k = 0;       // 0 is all.
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;  // This counts the tokens of the prompt and the reply.
  double presence_penalty = 0;    // These two count the reply alone.
  double frequency_penalty = 0;
  std::map<int32_t, float> logit_bias;
  uint64_t seed = 0;
};

struct Request {
  std::vector<int32_t> prompt;
  int64_t max_tokens = 1;  // The reply also ends when the context is full.
  int64_t min_tokens = 0;  // Until then, no stop token can be chosen.
  std::vector<int32_t> stop_tokens;
  Sampling sampling;
  std::optional<int64_t> logprobs;                // How many of the likeliest tokens to report with each.
  std::shared_ptr<const AdapterVersion> adapter;  // Null for the base.
  MakeTokenMask constraint;    // It may be empty. With one, a stop token is chosen only where the mask is complete.
  bool scores_prompt = false;  // The prompt's tokens get log-probabilities too, so none of it comes from the cache.
};

// The model's own log-probability: before any penalty or temperature.
struct Scored {
  int32_t id = 0;
  float logprob = 0;
};

enum class Finish { kNotYet, kStop, kLength };

struct Token {
  Scored chosen;                    // It has a log-probability only if the request asked for them.
  std::vector<Scored> likeliest;    // In falling order.
  Finish finish = Finish::kNotYet;  // With kStop, `chosen` is the stop token.
  int64_t cached_tokens = 0;        // The prompt's tokens that came from the cache.
  float sampled_logprob = 0;        // Under the distribution that it was drawn from. It is 0 for a greedy choice.
};

}  // namespace graft::infer
