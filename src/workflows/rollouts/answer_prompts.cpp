#include "base/random.h"
#include "workflows/rollouts/sampled_rows.h"

namespace graft::workflows {
namespace {

constexpr size_t kSampledAtOnce = 256;

// Returns the rows with their prompts answered. It adds the completions to `completions`, and stops early once
// `should_stop` says so.
train::Examples with_answers(CompletionSampler& sampler, const train::Trainer& trainer, const train::Examples& rows,
                             uint64_t key, std::vector<Completion>& completions,
                             const std::function<bool()>& should_stop) {
  const auto sampled = std::make_shared<std::map<size_t, data::Example>>();
  for (size_t next = 0; next < rows.count && !should_stop();) {
    std::vector<data::Example> prompts;
    std::vector<size_t> places;
    std::vector<uint64_t> keys;
    for (; next < rows.count && prompts.size() < kSampledAtOnce; ++next) {
      data::Example row = rows.at(next);
      if (row.trained_tokens() > 0) continue;
      prompts.push_back(std::move(row));
      places.push_back(next);
      keys.push_back(derive(key, next));
    }
    if (prompts.empty()) break;
    for (size_t i = 0; Completion& completion : sampler.sample(trainer, prompts, keys, 1)) {
      sampled->emplace(places[i], answered(prompts[i], completion));
      completions.push_back(std::move(completion));
      ++i;
    }
  }
  return {rows.count, [rows, sampled](size_t row) { return sampled->contains(row) ? sampled->at(row) : rows.at(row); }};
}

}  // namespace

void answer_prompts(RowSource& rows, const SamplingSettings& sampling, int64_t seed) {
  const auto sampler = std::make_shared<CompletionSampler>(sampling);
  rows.sample_training = [sampler, seed, own_rows = rows.training](const train::Trainer& trainer, int64_t step) {
    train::StepRows taken = own_rows(step);
    std::vector<Completion> completions;
    taken.examples = with_answers(*sampler, trainer, taken.examples, derive(derive(seed, "rollouts"), step),
                                  completions, [] { return false; });
    if (!completions.empty())
      taken.rollouts = std::make_shared<train::Rollouts>(train::Rollouts{.metrics = completion_metrics(completions)});
    return taken;
  };
  rows.sample_validation = [sampler, seed, own_rows = rows.validation](const train::Trainer& trainer, int64_t step,
                                                                       const train::SignalCheck& own_signal) {
    int signal = 0;
    const auto should_stop = [&] { return (signal = trainer.agree_on_signal(own_signal())) != 0; };
    std::vector<Completion> completions;
    const train::Examples examples =
        with_answers(*sampler, trainer, own_rows(step), derive(seed, "validation"), completions, should_stop);
    return signal != 0 ? train::Evaluation{.signal = signal} : trainer.evaluate(examples, own_signal);
  };
}

}  // namespace graft::workflows
