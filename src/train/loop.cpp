#include "train/loop.h"

#include "base/log.h"
#include "base/progress.h"

namespace graft::train {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr double kSecondsBetweenSaves = 600;
constexpr int64_t kMostSkippedInARow = 3;

// JSON has no NaN or infinity, and null would hide which it was.
Json number(double value) { return std::isfinite(value) ? Json(value) : Json(std::isnan(value) ? "nan" : "inf"); }

Json or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }
std::optional<double> optional_of(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<double>());
}

void fill_from(const fs::path& file, const formats::NamedTensors& targets) {
  formats::NamedTensors saved = formats::read_safetensors(file);
  for (const auto& [name, target] : targets) {
    const Tensor source = formats::take_tensor(saved, name, target.sizes(), file.string());
    target.copy_(source);
    formats::release_pages(source);
  }
}

}  // namespace

Loop::Loop(Trainer& trainer, const Checkpoints& checkpoints, const LoopSettings& settings, LoopHooks hooks)
    : trainer_(trainer), checkpoints_(checkpoints), settings_(settings), hooks_(std::move(hooks)) {
  if (settings.patience > 0) best_weights_ = trainer.optimizer().state().weights.clone();
}

formats::NamedTensors Loop::optimizer_tensors() const {
  const AdamW& optimizer = trainer_.optimizer();
  formats::NamedTensors tensors = optimizer.by_name(optimizer.state().mean, "mean.");
  tensors.merge(optimizer.by_name(optimizer.state().variance, "variance."));
  if (best_weights_.defined()) tensors.merge(optimizer.by_name(best_weights_, "best."));
  return tensors;
}

void Loop::save() const {
  if (!trainer_.optimizer().weights_are_finite()) {
    throw Error("the weights overflowed by step {}, so they weren't saved; lower --lr", state_.step);
  }
  const Json state = {{"step", state_.step},
                      {"updates", state_.updates},
                      {"skipped_in_a_row", state_.skipped_in_a_row},
                      {"loss", state_.loss},
                      {"eval_loss", or_null(state_.eval_loss)},
                      {"best_eval_loss", or_null(state_.best_eval_loss)},
                      {"best_step", state_.best_step},
                      {"evaluations_since_best", state_.evaluations_since_best},
                      {"run", hooks_.run_state}};
  checkpoints_.save(state_.step, state, [&](const fs::path& folder) {
    hooks_.write_result(folder);
    formats::write_safetensors(folder / kOptimizerFile, optimizer_tensors());
  });
}

void Loop::restore(const Checkpoint& checkpoint) {
  const Json& saved = checkpoint.state;
  state_ = {saved.at("step"),
            saved.at("updates"),
            saved.at("skipped_in_a_row"),
            saved.at("loss"),
            optional_of(saved.at("eval_loss")),
            optional_of(saved.at("best_eval_loss")),
            saved.at("best_step"),
            saved.at("evaluations_since_best")};
  const AdamW& optimizer = trainer_.optimizer();
  fill_from(checkpoint.folder / hooks_.weights_file, optimizer.by_name(optimizer.state().weights));
  fill_from(checkpoint.folder / kOptimizerFile, optimizer_tensors());
  trainer_.weights_changed();
}

bool Loop::finished() const {
  return state_.step >= settings_.learning_rate.steps ||
         (settings_.patience > 0 && state_.evaluations_since_best >= settings_.patience);
}

// Returns the progress bar's note.
std::string Loop::take_step() {
  const Stopwatch watch;
  const double lr = settings_.learning_rate.after(state_.step);
  const int64_t step = ++state_.step;
  const StepReport report =
      trainer_.step(hooks_.rows(step), {lr, settings_.weight_decay, state_.updates + 1}, settings_.clip);
  const double seconds = watch.seconds();
  Json line = {{"step", step},
               {"loss", number(report.loss)},
               {"lr", lr},
               {"grad_norm", number(report.gradient_norm)},
               {"tokens", report.tokens},
               {"trained_tokens", report.trained_tokens},
               {"seconds", seconds}};
  if (!report.applied) line["skipped"] = true;
  hooks_.record(line);

  if (report.applied) {
    ++state_.updates;
    state_.skipped_in_a_row = 0;
    state_.loss = report.loss;
  } else {
    log::warn("step {} was skipped: its loss is {} and its gradient norm {}. Its rows: {}", step, report.loss,
              report.gradient_norm, hooks_.name_rows(step));
    if (++state_.skipped_in_a_row >= kMostSkippedInARow || finished()) {
      throw Error(
          "stopped at step {}: the loss or the gradient was not finite {} times in a row. No such step was applied or "
          "saved. Lower --lr, or check the model's weights",
          step, state_.skipped_in_a_row);
    }
  }
  return fmt::format("loss {:.4f}  {:.0f} tokens/s", report.loss, static_cast<double>(report.tokens) / seconds);
}

void Loop::validate() {
  const double loss = trainer_.evaluate(hooks_.validation).loss;
  hooks_.record({{"step", state_.step}, {"eval_loss", number(loss)}});
  log::info("step {}: validation loss {:.4f}", state_.step, loss);
  state_.eval_loss = std::isfinite(loss) ? std::optional(loss) : std::nullopt;
  if (!state_.eval_loss && !(best_weights_.defined() && state_.best_eval_loss)) {
    throw Error("stopped at step {}: the validation loss is {}. Earlier checkpoints are intact; lower --lr",
                state_.step, loss);
  }
  ++state_.evaluations_since_best;
  if (!state_.eval_loss || (state_.best_eval_loss && loss >= *state_.best_eval_loss)) return;
  state_.best_eval_loss = loss;
  state_.best_step = state_.step;
  state_.evaluations_since_best = 0;
  if (best_weights_.defined()) best_weights_.copy_(trainer_.optimizer().state().weights);
}

bool Loop::run() {
  const auto due = [&](int64_t every) { return every > 0 && state_.step % every == 0; };
  Progress progress("step", settings_.learning_rate.steps, Progress::Unit::kItems, state_.step);
  Stopwatch since_save;
  while (!finished()) {
    const std::string note = take_step();
    progress.update(state_.step, note);
    if (!hooks_.validation.empty() && (due(settings_.eval_every) || finished())) validate();
    const bool interrupted = hooks_.interrupted();
    const bool save_is_due =
        due(settings_.save_every) || (settings_.save_every == 0 && since_save.seconds() > kSecondsBetweenSaves);
    // After a skipped step the weights may be the cause, and a checkpoint of them would displace a good one.
    if (interrupted || finished() || (save_is_due && state_.skipped_in_a_row == 0)) {
      save();
      since_save = {};
    }
    if (interrupted && !finished()) return false;
  }
  if (best_weights_.defined() && state_.best_eval_loss && state_.best_step != state_.step) {
    log::info("the result is step {}'s, whose validation loss of {:.4f} was the best", state_.best_step,
              *state_.best_eval_loss);
    trainer_.optimizer().state().weights.copy_(best_weights_);
    trainer_.weights_changed();
    state_.eval_loss = state_.best_eval_loss;
  }
  return true;
}

}  // namespace graft::train
