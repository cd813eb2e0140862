#include "workflows/fine_tune/schedule.h"

#include "base/plural.h"
#include "base/spelling.h"
#include "train/optim/learning_rate.h"

namespace graft::workflows {
namespace {

// When no length is given, the data is repeated until the run reaches the first of these. The default rate needs about
// a hundred steps to teach a task. The other two limits keep the model from memorising a few rows or long texts.
constexpr int64_t kEnoughSteps = 100;
constexpr int64_t kEnoughTrainedTokens = 100'000;
constexpr int64_t kMostChosenEpochs = 20;

train::LearningRate::Shape shape_of(const std::string& schedule) {
  using Shape = train::LearningRate::Shape;
  const std::map<std::string, Shape> shapes = {{"cosine", Shape::kCosine},
                                               {"linear", Shape::kLinear},
                                               {"constant", Shape::kConstant},
                                               {"inverse-sqrt", Shape::kInverseSqrt},
                                               {"wsd", Shape::kWarmupStableDecay}};
  return shapes.at(schedule);
}

}  // namespace

std::string choose_length(FineTuneSpec& spec, const TrainingData& data, std::optional<int64_t> earlier_steps) {
  if (spec.epochs || spec.max_steps) return "";
  if (earlier_steps) {
    if (*earlier_steps % data.steps_per_epoch == 0) {
      spec.epochs = *earlier_steps / data.steps_per_epoch;
    } else {
      spec.max_steps = earlier_steps;
    }
    return "the length that the run already had";
  }
  const int64_t trained_tokens = std::max<int64_t>(data.training.totals.trained_tokens, 1);
  spec.epochs = std::min({kernels::ceil_div(kEnoughSteps, data.steps_per_epoch),
                          kernels::ceil_div(kEnoughTrainedTokens, trained_tokens), kMostChosenEpochs});
  if (*spec.epochs == 1) return "1 epoch";
  return fmt::format("{} epochs, chosen because the data is small; {} sets another number", *spec.epochs,
                     spell("epochs"));
}

train::LoopSettings resolve_schedule(FineTuneSpec& spec, int64_t steps_per_epoch, bool samples, const Json& inherited) {
  const int64_t steps = spec.max_steps.value_or(spec.epochs.value_or(1) * steps_per_epoch);
  // run.yaml leaves out a count that was derived from the run's length, so that it is derived again for a new length.
  const auto resolve_count = [&](const char* name, std::optional<int64_t>& count, int64_t usual) {
    if (count) return;
    const Json earlier = inherited.is_null() ? Json() : inherited.at(name);
    count = earlier.is_null() ? usual : earlier.get<int64_t>();
    if (count == usual) spec.run.recorded_instead[name] = nullptr;
  };
  // The warm-up starts from 0, so a run of one step would learn nothing with it.
  resolve_count("warmup-steps", spec.warmup_steps, std::min(kernels::ceil_div(3 * steps, 100), steps - 1));
  const int64_t warmup_steps = *spec.warmup_steps;
  if (spec.schedule == "wsd") {
    resolve_count("decay-steps", spec.decay_steps,
                  std::min(kernels::ceil_div(steps, 10), std::max<int64_t>(steps - warmup_steps, 0)));
  }
  if (spec.decay_steps && warmup_steps + *spec.decay_steps > steps) {
    throw InputError("{} and {} don't fit in the run's {}", spell("warmup-steps", warmup_steps),
                     spell("decay-steps", *spec.decay_steps), counted(steps, "step"));
  }

  train::LearningRate rate{shape_of(spec.schedule), spec.lr.value(), steps, warmup_steps, spec.decay_steps.value_or(0)};
  if (spec.recipe) rate.cycles = spec.recipe->cosine_cycles;
  kernels::AdamWStep adam = spec.recipe ? spec.recipe->adam : kernels::AdamWStep();
  adam.weight_decay = spec.weight_decay;
  const auto update = [rate, adam](int64_t steps_done, int64_t /*updates*/) {
    kernels::AdamWStep next = adam;
    next.lr = rate.after(steps_done);
    return next;
  };
  const int64_t iterations = spec.objective.num_iterations.value_or(1);
  return {.steps = steps,
          .update = update,
          .scaler = spec.run.compute.precision == "fp16" ? std::optional(train::LossScaler()) : std::nullopt,
          .clip = spec.run.clip_grad,
          .eval_every = kernels::round_up(spec.eval_every.value_or(steps_per_epoch), iterations),
          .patience = spec.patience.value_or(0),
          .save_every = kernels::round_up(spec.run.save_every.value_or(0), iterations),
          .validates_start = !spec.recipe,
          .steps_per_rollout = samples ? iterations : 0,
          .headline = spec.objective.headline()};
}

}  // namespace graft::workflows
