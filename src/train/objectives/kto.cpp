// KTO. With h = log π(answer) - log π_reference(answer), a good answer costs 1 - σ(β (h - z)) and a bad one
// 1 - σ(β (z - h)). The baseline z estimates the policy's KL divergence from the reference, and has no gradient.
#include "train/objectives/answer_sums.h"
#include "train/objectives/objectives.h"

namespace graft::train {
namespace {

using data::kChosen;
using data::kRejected;

// Joins each row's prompt to the answer of the row before it. The first row gets the last one's.
Examples mismatched(const Examples& examples, int64_t max_length) {
  return {examples.count, [examples, max_length](size_t row) {
            const data::Example own = examples.at(row).sequences().back();
            const data::Example other = examples.at((row + examples.count - 1) % examples.count).sequences().back();
            data::Example joined = own.context(own.first_trained());
            const int64_t first = other.first_trained();
            joined.append(other, first, std::min(other.size(), first + max_length - joined.size()));
            return joined;
          }};
}

class Kto final : public Objective {
 public:
  Kto(KtoSettings settings, FrozenModel reference) : settings_(settings), reference_(std::move(reference)) {}

  int64_t rows_together() const override { return 1; }

  std::vector<std::string> metric_names() const override {
    return {"rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected", "rewards/margins", "kl"};
  }

  StepLoss begin_step(const Step& step, const model::Schedule& schedule) const override {
    const model::Schedule of_reference = reference_.beside(schedule);
    const auto rows = static_cast<double>(step.rows());
    const Step others = step.with_examples(mismatched(step.examples(), settings_.max_length));
    const Tensor gain = (answer_log_probabilities(others, schedule, step.adapter()) -
                         answer_log_probabilities(others, of_reference, reference_.adapter))
                            .sum();
    step.data_group().all_reduce(gain);
    const Tensor baseline = (gain / rows).clamp_min(0);

    // Each side's metrics are means over its own rows, but the step's sums are divided by all of them.
    std::vector<double> to_own_mean(2);
    for (size_t row = 0; row < step.examples().count; ++row) ++to_own_mean[step.examples().at(row).answer];
    for (double& count : to_own_mean) count = rows / std::max(count, 1.0);

    const ops::Backend& backend = schedule.backend;
    const auto terms = [this, baseline, &backend, factors = backend.upload(at::tensor(to_own_mean)),
                        reference = answer_log_probabilities(step, of_reference, reference_.adapter)](
                           const model::Batch& batch, const Tensor& log_probabilities) {
      const BatchAnswers answers(batch, backend);
      const Tensor sums = answers.sums(log_probabilities);
      const Tensor gains = sums - reference.index_select(0, answers.rows());
      const auto loss_of = [&](int64_t side, double sign, double weight) {
        const Tensor each = 1 - ((gains.select(1, side) - baseline) * (sign * settings_.beta)).sigmoid();
        return (each * answers.lengths().select(1, side).gt(0)).sum() * weight;
      };
      const Tensor loss =
          loss_of(kChosen, 1, settings_.desirable_weight) + loss_of(kRejected, -1, settings_.undesirable_weight);

      const at::NoGradGuard no_grad;
      const Tensor rewards = gains.sum(0).narrow(0, 0, 2) * factors * settings_.beta;
      return BatchTerms{loss,
                        at::cat({rewards, sums.sum(0).narrow(0, 0, 2) * factors,
                                 (rewards[kChosen] - rewards[kRejected]).view(1), (baseline * sums.size(0)).view(1)})};
    };
    return {.divisor = rows, .terms = terms};
  }

 private:
  KtoSettings settings_;
  FrozenModel reference_;
};

}  // namespace

std::shared_ptr<const Objective> make_objective(const KtoSettings& settings, const FrozenModel& frozen) {
  return std::make_shared<Kto>(settings, frozen);
}

}  // namespace graft::train
