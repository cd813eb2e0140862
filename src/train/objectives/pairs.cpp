// DPO, SimPO and ORPO. For an answer of n tokens, L is the sum of their log-probabilities, h = L - L_reference and
// m = L / n. Each loss compares the chosen answer's with the rejected one's.
#include <ATen/ops/log_sigmoid.h>

#include "train/objectives/answer_sums.h"
#include "train/objectives/objectives.h"

namespace graft::train {
namespace {

using data::kChosen;
using data::kRejected;
using Loss = PairSettings::Loss;

Tensor chosen_minus_rejected(const Tensor& values) { return values.select(1, kChosen) - values.select(1, kRejected); }

// -log σ(x), where the label is wrong with probability `smoothing`.
Tensor logistic_loss(const Tensor& x, double smoothing = 0) {
  return at::log_sigmoid(x) * (smoothing - 1) - at::log_sigmoid(-x) * smoothing;
}

// The figures of a micro-batch's pairs: each is [pairs, answers].
struct Pairs {
  Tensor sums, lengths, gains;  // L, n and h.

  Tensor means() const { return sums / lengths; }
  // The difference of the answers' log(p / (1 - p)), where p = e^m. An answer that is certain would have infinite odds.
  Tensor log_odds_ratio() const {
    const Tensor mean = means().clamp_max(-1e-12);
    return chosen_minus_rejected(mean - mean.expm1().neg().log());
  }
};

class Pairwise final : public Objective {
 public:
  Pairwise(PairSettings settings, FrozenModel reference)
      : settings_(std::move(settings)), reference_(std::move(reference)) {}

  int64_t rows_together() const override { return 1; }

  std::vector<std::string> metric_names() const override {
    std::vector<std::string> names = {"rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies",
                                      "logps/chosen",   "logps/rejected",   "nll_loss"};
    if (is_orpo()) names.insert(names.end(), {"log_odds_chosen", "log_odds_ratio"});
    return names;
  }

  StepLoss begin_step(const Step& step, const model::Schedule& schedule) const override {
    const Tensor reference = settings_.has_reference
                                 ? answer_log_probabilities(step, reference_.beside(schedule), reference_.adapter)
                                 : Tensor();
    // The cross-entropy is a mean over the step's chosen tokens, but the step's sums are divided by its pairs.
    int64_t chosen_tokens = step.trained_tokens();
    for (size_t row = 0; row < step.examples().count; ++row)
      chosen_tokens -= step.examples().at(row).trained_tokens_of(kRejected);
    const auto pairs = static_cast<double>(step.rows());
    const double per_token = pairs / static_cast<double>(chosen_tokens);

    const auto terms = [this, reference, per_token, &backend = schedule.backend](const model::Batch& batch,
                                                                                 const Tensor& log_probabilities) {
      const BatchAnswers answers(batch, backend);
      const Tensor sums = answers.sums(log_probabilities);
      const Tensor gains = reference.defined() ? sums - reference.index_select(0, answers.rows()) : sums;
      const Tensor cross_entropy = (sums.select(1, kChosen) + sums.select(1, data::kLearnedPrompt)) * -per_token;
      return terms_of({sums.narrow(1, 0, 2), answers.lengths().narrow(1, 0, 2), gains.narrow(1, 0, 2)}, cross_entropy);
    };
    return {.divisor = pairs, .terms = terms};
  }

 private:
  bool is_orpo() const { return settings_.terms[0].loss == Loss::kOrpo; }

  Tensor loss_of(Loss loss, const Pairs& pairs) const {
    const double beta = settings_.beta, smoothing = settings_.label_smoothing;
    switch (loss) {
      case Loss::kRobust: {
        const Tensor x = chosen_minus_rejected(pairs.gains) * beta;
        return (logistic_loss(x) * (1 - smoothing) - logistic_loss(-x) * smoothing) / (1 - 2 * smoothing);
      }
      case Loss::kHinge:
        return (1 - chosen_minus_rejected(pairs.gains) * beta).relu();
      case Loss::kIpo:
        return (chosen_minus_rejected(pairs.gains / pairs.lengths) - 1 / (2 * beta)).square();
      case Loss::kSigmoidNorm:
        return logistic_loss(chosen_minus_rejected(pairs.gains / pairs.lengths) * beta);
      case Loss::kSimpo:
        return logistic_loss(chosen_minus_rejected(pairs.means()) * beta - settings_.margin, smoothing);
      case Loss::kOrpo:
        return logistic_loss(pairs.log_odds_ratio()) * beta;
      default:
        return logistic_loss(chosen_minus_rejected(pairs.gains) * beta, smoothing);
    }
  }

  BatchTerms terms_of(const Pairs& pairs, const Tensor& cross_entropy) const {
    std::vector<Tensor> losses;
    losses.reserve(settings_.terms.size());
    for (const auto [loss, weight] : settings_.terms)
      losses.push_back((loss == Loss::kSft ? cross_entropy : loss_of(loss, pairs)) * weight);
    const Tensor loss = at::cat(losses).sum();

    const at::NoGradGuard no_grad;
    const Tensor rewards = (settings_.has_reference ? pairs.gains : pairs.means()) * settings_.beta;
    const Tensor margins = chosen_minus_rejected(rewards).unsqueeze(1);
    std::vector<Tensor> metrics = {rewards, margins, margins.gt(0).to(at::kDouble),
                                   settings_.has_reference ? pairs.sums : pairs.means(), cross_entropy.unsqueeze(1)};
    if (is_orpo()) {
      const Tensor ratio = pairs.log_odds_ratio().unsqueeze(1);
      metrics.insert(metrics.end(), {ratio, at::log_sigmoid(ratio)});
    }
    return {loss, at::cat(metrics, 1).sum(0)};
  }

  PairSettings settings_;
  FrozenModel reference_;
};

}  // namespace

std::shared_ptr<const Objective> make_objective(const PairSettings& settings, const FrozenModel& frozen) {
  return std::make_shared<Pairwise>(settings, frozen);
}

}  // namespace graft::train
