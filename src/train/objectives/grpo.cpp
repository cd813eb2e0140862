// GRPO. With ρ the ratio of a token's probability now to that when it was sampled, A its completion's advantage, and
// d = log π_reference - log π, a token costs
//   -min(ρ A, clip(ρ, 1 - ε_low, 1 + ε_high) A) + β ρ (e^d - d - 1)
#include "train/objectives/objectives.h"

namespace graft::train {
namespace {

// What each output of a micro-batch takes from its completion, as tensors [outputs] on the device.
struct OutputTraits {
  OutputTraits(const model::Batch& batch, const Rollouts& rollouts, const ops::Backend& backend) {
    std::map<const Rollouts::Completion*, int64_t> numbers;
    std::vector<int64_t> own_numbers;
    std::vector<double> own_advantages, own_lengths;
    for (size_t output = 0; output < batch.output_rows.size(); ++output) {
      const Rollouts::Completion& completion =
          rollouts.completions[batch.output_rows[output]][batch.output_answers[output]];
      own_numbers.push_back(numbers.try_emplace(&completion, std::ssize(numbers)).first->second);
      own_advantages.push_back(completion.advantage);
      own_lengths.push_back(static_cast<double>(completion.tokens));
    }
    completions = backend.upload(at::tensor(own_numbers));
    advantages = backend.upload(at::tensor(own_advantages));
    lengths = backend.upload(at::tensor(own_lengths));
  }

  Tensor completion_means(const Tensor& values) const {
    return values.new_zeros(values.sizes()).index_add(0, completions, values).index_select(0, completions) / lengths;
  }

  Tensor completions, advantages, lengths;
};

class Grpo final : public Objective {
 public:
  Grpo(GrpoSettings settings, FrozenModel reference) : settings_(settings), reference_(std::move(reference)) {}

  void adjust(model::Packing& packing) const override { packing.temperature = settings_.temperature; }

  std::vector<std::string> metric_names() const override {
    std::vector<std::string> names = {"clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"};
    if (settings_.beta > 0) names.emplace_back("kl");
    return names;
  }

  StepLoss begin_step(const Step& step, const model::Schedule& schedule) const override {
    const std::shared_ptr<Rollouts>& rollouts = step.rollouts();
    if (settings_.beta > 0 && !std::exchange(rollouts->is_scored, true)) {
      step.score(reference_.beside(schedule), reference_.adapter, [&](const model::Batch& batch, const Tensor& values) {
        rollouts->of_reference[batch.number] = values.to(at::kDouble);
      });
    }
    // These count the completions that the step leaves out for having no advantage, too.
    int64_t completions = 0, tokens = 0;
    for (const std::vector<Rollouts::Completion>& group : rollouts->completions) {
      completions += std::ssize(group);
      for (const Rollouts::Completion& completion : group) tokens += completion.tokens;
    }
    tokens = std::max<int64_t>(tokens, 1);
    using enum GrpoSettings::Loss;
    const auto divisor = static_cast<double>(settings_.loss == kDapo   ? tokens
                                             : settings_.loss == kGrpo ? completions
                                                                       : completions * settings_.max_completion_length);
    const auto terms = [this, rollouts, &backend = schedule.backend,
                        to_token_mean = divisor / static_cast<double>(tokens)](const model::Batch& batch,
                                                                               const Tensor& log_probabilities) {
      BatchTerms own = terms_of(batch, log_probabilities.to(at::kDouble), *rollouts, backend);
      own.metrics.mul_(to_token_mean);
      return own;
    };
    return {.divisor = divisor, .terms = terms};
  }

 private:
  BatchTerms terms_of(const model::Batch& batch, const Tensor& log_p, Rollouts& rollouts,
                      const ops::Backend& backend) const {
    const OutputTraits traits(batch, rollouts, backend);
    // The first step on some rollouts has the weights that sampled them.
    const Tensor log_ratio = log_p - rollouts.when_sampled.try_emplace(batch.number, data_of(log_p)).first->second;
    const Tensor ratio = (settings_.ratio_of_sequences ? traits.completion_means(log_ratio) : log_ratio).exp();
    const double low = 1 - settings_.epsilon_low, high = 1 + settings_.epsilon_high;
    Tensor losses = -(ratio * traits.advantages).minimum(ratio.clamp(low, high) * traits.advantages);

    const Tensor clipped_low = ratio.lt(low).logical_and(traits.advantages.lt(0)).sum(at::kDouble).view(1);
    const Tensor clipped_high = ratio.gt(high).logical_and(traits.advantages.gt(0)).sum(at::kDouble).view(1);
    std::vector<Tensor> metrics = {clipped_low, clipped_high, clipped_low + clipped_high};
    if (settings_.beta > 0) {
      const Tensor d = rollouts.of_reference.at(batch.number) - log_p;
      const Tensor kl = (d.expm1() - d) * log_ratio.exp();
      losses = losses + kl * settings_.beta;
      metrics.push_back(data_of(kl).sum().view(1));
    }
    return {(settings_.loss == GrpoSettings::Loss::kGrpo ? losses / traits.lengths : losses).sum(), at::cat(metrics)};
  }

  GrpoSettings settings_;
  FrozenModel reference_;
};

}  // namespace

std::shared_ptr<const Objective> make_objective(const GrpoSettings& settings, const FrozenModel& frozen) {
  return std::make_shared<Grpo>(settings, frozen);
}

}  // namespace graft::train
