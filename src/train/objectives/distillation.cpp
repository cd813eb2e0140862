// Distillation: a divergence between the student's distribution s and the teacher's t, at each trained token.
//
// Each divergence D has a slope u = dD/ds, up to a constant, so its gradient in the logits is s (u - Σ s u). That is
// formed here beside the value, a few rows at a time, so no graph of vocabulary-sized tensors is kept.
#include <ATen/ops/logaddexp.h>

#include "train/objectives/objectives.h"

namespace graft::train {
namespace {

// This many logits at a time stay in a processor's cache. A GPU takes all the rows that it is given.
constexpr int64_t kCachedLogits = 1 << 17;

struct Divergence {
  Tensor value;     // Summed over the rows.
  Tensor gradient;  // With respect to the student's logits.
};

// KL(t ‖ s). Without `subtracts_entropy` it is the cross-entropy, which has the same gradient.
Divergence forward_kl(const Tensor& log_s, const Tensor& log_t, bool subtracts_entropy) {
  const Tensor t = log_t.exp();
  return {(subtracts_entropy ? log_t - log_s : -log_s).mul_(t).sum(), log_s.exp().sub_(t)};
}

// KL(s ‖ other), with `other` held constant.
Divergence kl_from_student(const Tensor& log_s, const Tensor& log_other) {
  const Tensor s = log_s.exp();
  const Tensor terms = (log_s - log_other).mul_(s);
  const Tensor by_row = terms.sum(1, /*keepdim=*/true);
  return {by_row.sum(), terms.addcmul_(s, by_row, -1)};
}

// β KL(t ‖ M) + (1 - β) KL(s ‖ M), with M = β t + (1 - β) s. The slopes through M cancel.
Divergence jensen_shannon(const Tensor& log_s, const Tensor& log_t, double beta) {
  const Tensor log_m = at::logaddexp(log_s + std::log1p(-beta), log_t + std::log(beta));
  const auto [value, gradient] = kl_from_student(log_s, log_m);
  return {value * (1 - beta) + (log_t - log_m).mul_(log_t.exp()).sum() * beta, gradient.mul_(1 - beta)};
}

class Distillation final : public Objective {
 public:
  Distillation(DistillationSettings settings, FrozenModel teacher)
      : settings_(settings), teacher_(std::move(teacher)) {}

  // Both models run the same micro-batches, so tokens are shared only if both can share them.
  void adjust(model::Packing& packing) const override {
    const model::Packing teachers = teacher_.decoder->packing(teacher_.adapter, 0, /*training=*/false);
    packing.shares_prefix &= teachers.shares_prefix;
    packing.shares_trunks &= teachers.shares_trunks;
  }

  std::vector<std::string> metric_names() const override { return {"kd_loss", "class_loss"}; }

  StepLoss begin_step(const Step& step, const model::Schedule& schedule) const override {
    const auto tokens = static_cast<double>(step.trained_tokens());
    const auto start = [this, of_teacher = teacher_.beside(schedule),
                        prefix = std::make_shared<model::SharedPrefix::KeysValues>()](const model::Batch& batch) {
      model::Batch own = batch;
      own.use(teacher_.adapter);
      own.dropout_seeds.reset();
      own.routing = nullptr;
      if (own.prefix.role == model::SharedPrefix::Role::kFirst) prefix->clear();
      own.prefix.keys_values = prefix;
      return [this, labels = batch.labels, teacher_logits = of_teacher.deferred_logits(std::move(own))](
                 int64_t first, const Tensor& logits) {
        const int64_t rows = logits.size(0);
        return terms_of(logits, teacher_logits({first, rows}), labels.narrow(0, first, rows));
      };
    };
    return {.divisor = tokens,
            .terms_of_logits = start,
            .gradient_factor =
                settings_.follows_torchtune ? static_cast<double>(settings_.torchtune_micro_batches) / tokens : 1};
  }

 private:
  Divergence divergence(const Tensor& log_s, const Tensor& log_t) const {
    const double beta = settings_.beta;
    if (beta == 0) return forward_kl(log_s, log_t, !settings_.follows_torchtune);
    if (beta == 1) return kl_from_student(log_s, log_t);
    if (!settings_.follows_torchtune) return jensen_shannon(log_s, log_t, beta);
    const Divergence forward = forward_kl(log_s, log_t, false), reverse = kl_from_student(log_s, log_t);
    return {forward.value.lerp(reverse.value, beta), forward.gradient.lerp_(reverse.gradient, beta)};
  }

  BatchTerms terms_of(const Tensor& logits, const Tensor& teacher_logits, const Tensor& labels) const {
    const double temperature = settings_.temperature, ratio = settings_.ratio;
    // One model's head may be padded with more unused rows than the other's.
    const int64_t vocabulary = std::min(logits.size(1), teacher_logits.size(1));
    const auto distribution = [&](const Tensor& rows, double divisor) {
      return (divisor == 1 ? rows.narrow(1, 0, vocabulary) : rows.narrow(1, 0, vocabulary) / divisor).log_softmax(1);
    };
    const Tensor gradient = logits.new_zeros(logits.sizes());
    const Tensor sums = logits.new_zeros({2}, at::kDouble);
    const int64_t step = logits.is_cpu() ? kernels::ceil_div(kCachedLogits, vocabulary) : logits.size(0);
    for (int64_t first = 0; first < logits.size(0); first += step) {
      const auto own = [&](const Tensor& all) { return all.slice(0, first, first + step); };
      const Tensor log_s = distribution(own(logits), temperature);
      const auto [value, slope] = divergence(log_s, distribution(own(teacher_logits), temperature));
      const Tensor into = own(gradient).narrow(1, 0, vocabulary).add_(slope, ratio / temperature);

      const Tensor log_p = temperature == 1 ? log_s : distribution(own(logits), 1);
      const Tensor targets = own(labels).clamp_max(vocabulary - 1).unsqueeze(1);
      if (ratio < 1)
        into.add_(log_p.exp(), 1 - ratio).scatter_add_(1, targets, log_p.new_full(targets.sizes(), ratio - 1));
      sums.add_(at::cat({value.view(1), log_p.gather(1, targets).sum().neg().view(1)}));
    }
    return {sums[0] * ratio + sums[1] * (1 - ratio), sums, gradient};
  }

  DistillationSettings settings_;
  FrozenModel teacher_;
};

}  // namespace

std::shared_ptr<const Objective> make_objective(const DistillationSettings& settings, const FrozenModel& frozen) {
  return std::make_shared<Distillation>(settings, frozen);
}

}  // namespace graft::train
