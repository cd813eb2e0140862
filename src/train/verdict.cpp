#include "train/verdict.h"

namespace graft::train {
namespace {

// How far a loss must rise to count. The absolute part is for a start whose loss is already near 0.
struct Margin {
  double relative;
  double absolute;

  // A loss that is NaN has risen by any margin.
  bool is_exceeded(double start, double end) const { return !(end <= start + std::abs(start) * relative + absolute); }
};

constexpr Margin kWorse{0.01, 0.005};
constexpr Margin kFarWorse{0.2, 0.1};

}  // namespace

Verdict judge(const Trainer& trainer, const Loop::State& state, const LoopSettings& settings, const LoopHooks& hooks) {
  using Kind = Verdict::Kind;
  Verdict verdict;
  if (state.start_eval_loss && state.eval_loss) {
    const double start = *state.start_eval_loss;
    if (settings.patience > 0 && state.best_step == 0) return {Kind::kStartIsBest, start, start};
    if (*state.eval_loss < start) return {};
    if (kWorse.is_exceeded(start, *state.eval_loss)) verdict = {Kind::kWorseOnValidation, start, *state.eval_loss};
  }
  // Sampled answers change with the weights, so there are no fixed rows to measure again.
  if (!state.start_loss || settings.steps_per_rollout > 0) return verdict;

  // Losses of different steps differ by their rows, so the result is measured on the rows of step 1.
  const double start = *state.start_loss;
  const double end = trainer.evaluate(hooks.rows(1).examples).loss;
  if (!kWorse.is_exceeded(start, end)) return verdict;
  // One mislabelled row among those could make a good run look bad, so the last step's rows must agree.
  const double end_on_last_rows = state.step == 1 ? end : trainer.evaluate(hooks.rows(state.step).examples).loss;
  const auto both_exceed = [&](const Margin& margin) {
    return margin.is_exceeded(start, end) && margin.is_exceeded(start, end_on_last_rows);
  };
  if (both_exceed(kFarWorse)) return {Kind::kDiverged, start, end};
  return both_exceed(kWorse) ? Verdict{Kind::kWorseOnTraining, start, end} : verdict;
}

}  // namespace graft::train
