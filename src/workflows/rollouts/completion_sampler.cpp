#include "workflows/rollouts/completion_sampler.h"

#include "base/random.h"

namespace graft::workflows {

// The first rank of a tensor-parallel group schedules and samples, and returns the replies. The others only follow it.
std::vector<infer::Reply> CompletionSampler::generate(const train::Trainer& trainer,
                                                      std::vector<infer::Request> requests) {
  const parallel::Group& group = trainer.groups().tensor;
  if (!model_) model_.emplace(trainer.backend(), group);
  model_->use_weights(trainer.decoder(), trainer.adapter());
  std::vector<infer::Reply> replies;
  if (group.rank() == 0) {
    replies = infer::generate(*model_, std::move(requests), settings_.cache_bytes);
    model_->dismiss_followers();
  } else {
    if (!requests.empty()) infer::reserve_cache(*model_, requests, settings_.cache_bytes);
    model_->follow();
  }
  model_->accompany_other_ranks();
  return replies;
}

std::vector<Completion> CompletionSampler::sample(const train::Trainer& trainer,
                                                  const std::vector<data::Example>& prompts,
                                                  const std::vector<uint64_t>& keys, int64_t count) {
  const parallel::Groups groups = trainer.groups();
  std::vector<infer::Request> requests;
  std::vector<int64_t> places;
  for (int64_t row = groups.data.rank(); row < std::ssize(prompts); row += groups.data.size()) {
    infer::Request request{
        .prompt = prompts[row].ids,
        .max_tokens = std::min(settings_.max_completion_length, settings_.max_length - prompts[row].size()),
        .stop_tokens = settings_.stops,
        .sampling = settings_.sampling};
    for (int64_t index = 0; index < count; ++index) {
      request.sampling.seed = derive(keys[row], index);
      requests.push_back(request);
      places.push_back(row * count + index);
    }
  }
  const std::vector<infer::Reply> replies = generate(trainer, std::move(requests));

  // This is an all-gather by all-reduce: each completion has a row of the table, to which the other ranks add zeros.
  enum Column { kLength, kIsTruncated, kLogProbability, kIds };
  const int64_t width = kIds + std::min(settings_.max_completion_length, settings_.max_length);
  const Tensor table = at::zeros({std::ssize(prompts) * count, width}, at::kDouble);
  for (size_t i = 0; i < replies.size(); ++i) {
    const infer::Reply& reply = replies[i];
    double* own = table.data_ptr<double>() + places[i] * width;
    own[kLength] = static_cast<double>(reply.tokens.size() + (reply.stopped ? 1 : 0));
    own[kIsTruncated] = reply.stopped ? 0 : 1;
    own[kLogProbability] = reply.sampled_logprob;
    double* end = std::ranges::copy(reply.tokens, own + kIds).out;
    if (reply.stopped) *end = reply.stop_token;
  }
  groups.all.all_reduce(table);
  std::vector<Completion> completions(table.size(0));
  for (const double* own = table.data_ptr<double>(); Completion& completion : completions) {
    completion = {{own + kIds, own + kIds + std::llround(own[kLength])}, own[kIsTruncated] != 0, own[kLogProbability]};
    own += width;
  }
  return completions;
}

train::Metrics completion_metrics(const std::vector<Completion>& completions) {
  double tokens = 0, least = INFINITY, most = 0, truncated = 0, log_probability = 0;
  for (const Completion& completion : completions) {
    const auto length = static_cast<double>(completion.ids.size());
    tokens += length;
    least = std::min(least, length);
    most = std::max(most, length);
    truncated += completion.is_truncated ? 1 : 0;
    log_probability += completion.log_probability;
  }
  const auto count = static_cast<double>(completions.size());
  return {{"completions/mean_length", tokens / count},
          {"completions/min_length", least},
          {"completions/max_length", most},
          {"completions/clipped_ratio", truncated / count},
          {"entropy", -log_probability / tokens}};
}

data::Example answered(const data::Example& prompt, const Completion& completion) {
  data::Example example = prompt;
  example.append({completion.ids, completion.ids}, 0, std::ssize(completion.ids));
  return example;
}

}  // namespace graft::workflows
