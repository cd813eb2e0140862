#include "train/loop.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "model/weights/expert_stacks.h"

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

std::optional<double> metric_named(const Metrics& metrics, const std::string& name) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found != metrics.end() && std::isfinite(found->second) ? std::optional(found->second) : std::nullopt;
}

}  // namespace

bool awaits_validation(const Checkpoint& checkpoint) { return checkpoint.state.value("validation_pending", false); }

void write_together(const fs::path& folder, const std::string& name, std::vector<formats::PlannedTensor> tensors) {
  if (!folder.empty()) return formats::stream_safetensors(folder / name, std::move(tensors));
  for (const formats::PlannedTensor& tensor : tensors) tensor.compute();
}

Loop::Loop(Trainer& trainer, const Checkpoints& checkpoints, const LoopSettings& settings, LoopHooks hooks)
    : trainer_(trainer), checkpoints_(checkpoints), settings_(settings), hooks_(std::move(hooks)) {
  if (settings.patience > 0) best_weights_ = trainer.parameters().weights().clone();
}

std::vector<std::pair<std::string, Tensor>> Loop::optimizer_buffers() const {
  std::vector<std::pair<std::string, Tensor>> buffers = {{"mean.", trainer_.optimizer().mean()},
                                                         {"variance.", trainer_.optimizer().variance()}};
  if (best_weights_.defined()) buffers.emplace_back("best.", best_weights_);
  return buffers;
}

void Loop::save() {
  saved_step_ = state_.step;
  const FlatParameters& parameters = trainer_.parameters();
  if (!std::isfinite(parameters.norm(parameters.weights()).item<double>())) {
    throw Error("the weights overflowed by step {}, so they weren't saved; lower {}", state_.step, spell("lr"));
  }
  Json state = {{"step", state_.step},
                {"updates", state_.updates},
                {"consumed_samples", state_.consumed_samples},
                {"skipped_in_a_row", state_.skipped_in_a_row},
                {"loss", state_.loss},
                {"eval_loss", or_null(state_.eval_loss)},
                {"best_eval_loss", or_null(state_.best_eval_loss)},
                {"best_step", state_.best_step},
                {"evaluations_since_best", state_.evaluations_since_best},
                {"start_loss", or_null(state_.start_loss)},
                {"start_eval_loss", or_null(state_.start_eval_loss)},
                {"eval_headline", or_null(state_.eval_headline)},
                {"start_eval_headline", or_null(state_.start_eval_headline)},
                {"validation_pending", state_.validation_pending},
                {"run", hooks_.run_state}};
  if (const auto& scaler = settings_.scaler)
    state["scaler"] = {
        {"scale", scaler->scale}, {"clean_steps", scaler->clean_steps}, {"overflows", scaler->overflows}};
  const auto write = [&](const fs::path& folder) {
    hooks_.write_result(folder);
    std::vector<formats::PlannedTensor> tensors;
    for (const auto& [prefix, flat] : optimizer_buffers())
      std::ranges::move(parameters.by_name(flat, prefix), std::back_inserter(tensors));
    write_together(folder, kOptimizerFile, std::move(tensors));
  };
  if (trainer_.groups().all.rank() > 0) return write({});
  checkpoints_.save(state_.step, state, write);
}

void Loop::restore(const Checkpoint& checkpoint) {
  const Json& saved = checkpoint.state;
  state_ = {saved.at("step"),
            saved.at("updates"),
            saved.at("consumed_samples"),
            saved.at("skipped_in_a_row"),
            saved.at("loss"),
            optional_of(saved.at("eval_loss")),
            optional_of(saved.at("best_eval_loss")),
            saved.at("best_step"),
            saved.at("evaluations_since_best"),
            optional_of(saved.value("start_loss", Json())),
            optional_of(saved.value("start_eval_loss", Json())),
            optional_of(saved.value("eval_headline", Json())),
            optional_of(saved.value("start_eval_headline", Json())),
            awaits_validation(checkpoint)};
  saved_step_ = state_.step;
  if (auto& scaler = settings_.scaler) {
    scaler->scale = saved.at("scaler").at("scale");
    scaler->clean_steps = saved.at("scaler").at("clean_steps");
    scaler->overflows = saved.at("scaler").at("overflows");
  }
  const FlatParameters& parameters = trainer_.parameters();
  const fs::path weights_file = checkpoint.folder / hooks_.weights_file,
                 optimizer_file = checkpoint.folder / kOptimizerFile;
  formats::NamedTensors weights = formats::read_safetensors(weights_file);
  model::unstack_experts(weights, trainer_.decoder().config);
  parameters.fill(parameters.weights(), std::move(weights), weights_file);
  for (const auto& [prefix, flat] : optimizer_buffers())
    parameters.fill(flat, formats::read_safetensors(optimizer_file), optimizer_file, prefix);
  trainer_.weights_changed();
}

bool Loop::finished() const {
  return state_.step >= settings_.steps ||
         (settings_.patience > 0 && state_.evaluations_since_best >= settings_.patience);
}

// Packs the next step's rows while the device works on this step.
void Loop::prepare_next() {
  next_.reset();
  if (state_.step >= settings_.steps || settings_.steps_per_rollout > 0) return;
  try {
    next_ = trainer_.prepare(hooks_.rows(state_.step + 1));
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
    // Bad data stops the run at its own step, once this one is recorded and perhaps saved.
  }
}

// Returns the progress bar's note.
std::string Loop::take_step() {
  const Stopwatch watch;
  kernels::AdamWStep update = settings_.update(state_.step, state_.updates);
  update.step = state_.updates + 1;
  const Step prepared = next_ ? *std::move(next_) : trainer_.prepare(hooks_.rows(state_.step + 1));
  const int64_t step = ++state_.step;
  state_.consumed_samples += prepared.rows();
  std::optional<LossScaler>& scaler = settings_.scaler;
  const QueuedStep queued =
      trainer_.queue(prepared, update, settings_.clip, scaler ? std::optional(scaler->scale) : std::nullopt);
  prepare_next();
  const StepReport report = queued.report();
  const double seconds = watch.seconds();
  Json line = {{"step", step},
               {"loss", number(report.loss)},
               {"lr", update.lr},
               {"grad_norm", number(report.gradient_norm)},
               {"tokens", report.tokens},
               {"trained_tokens", report.trained_tokens},
               {"seconds", seconds}};
  for (const auto& [name, value] : report.metrics) line[name] = number(value);
  if (scaler) line["loss_scale"] = scaler->scale;
  if (report.zeros) line["num_zeros"] = *report.zeros;
  if (!report.applied) line["skipped"] = true;
  hooks_.record(std::move(line));

  if (step == 1 && std::isfinite(report.loss)) state_.start_loss = report.loss;
  const bool scale_was_too_high = scaler && scaler->can_fall() && std::isfinite(report.loss);
  if (scaler) scaler->update(!report.applied);

  if (report.applied) {
    ++state_.updates;
    state_.skipped_in_a_row = 0;
    state_.loss = report.loss;
  } else if (!scale_was_too_high) {
    log::warn("step {} was skipped: its loss is {} and its gradient norm {}. Its rows: {}", step, report.loss,
              report.gradient_norm, hooks_.name_rows(step));
    if (++state_.skipped_in_a_row >= kMostSkippedInARow || finished()) {
      throw Error(
          "stopped at step {}: the loss or the gradient was not finite {} times in a row. No such step was applied or "
          "saved. Lower {}, or check the model's weights",
          step, state_.skipped_in_a_row, spell("lr"));
    }
  }
  const std::optional<double> headline = metric_named(report.metrics, settings_.headline);
  return fmt::format("loss {:.4f}{}  {:.0f} tokens/s", report.loss,
                     headline ? fmt::format("  {} {:.3f}", settings_.headline, *headline) : "",
                     static_cast<double>(report.tokens) / seconds);
}

// Returns the signal that cut the validation short, or 0.
int Loop::validate() {
  const Evaluation evaluation = hooks_.validate(state_.step);
  if (evaluation.signal != 0) return evaluation.signal;
  const double loss = evaluation.loss;
  Json line = {{"step", state_.step}, {"eval_loss", number(loss)}};
  for (const auto& [name, value] : evaluation.metrics) line["eval_" + name] = number(value);
  hooks_.record(std::move(line));
  const std::optional<double> headline = metric_named(evaluation.metrics, settings_.headline);
  log::info("step {}: validation loss {:.4f}{}", state_.step, loss,
            headline ? fmt::format(", {} {:.3f}", settings_.headline, *headline) : "");
  if (!best_weights_.defined()) state_.eval_headline = headline;
  state_.validation_pending = false;
  state_.eval_loss = std::isfinite(loss) ? std::optional(loss) : std::nullopt;
  if (state_.step == 0) {
    state_.start_eval_loss = state_.best_eval_loss = state_.eval_loss;
    state_.start_eval_headline = state_.eval_headline = headline;
    return 0;
  }
  if (!state_.eval_loss && !(best_weights_.defined() && state_.best_eval_loss)) {
    throw Error("stopped at step {}: the validation loss is {}. Earlier checkpoints are intact; lower {}", state_.step,
                loss, spell("lr"));
  }
  ++state_.evaluations_since_best;
  if (!state_.eval_loss || (state_.best_eval_loss && loss >= *state_.best_eval_loss)) return 0;
  state_.best_eval_loss = loss;
  state_.best_step = state_.step;
  state_.eval_headline = headline;
  state_.evaluations_since_best = 0;
  if (best_weights_.defined()) best_weights_.copy_(trainer_.parameters().weights());
  return 0;
}

// Does what follows a step's update. If a signal interrupts the validation, it is returned, and a resumed run starts
// here.
int Loop::finish_step() {
  if (const int signal = state_.validation_pending ? validate() : 0; signal != 0) return signal;
  if (hooks_.after_step) hooks_.after_step(trainer_, state_.step);
  return 0;
}

void Loop::take_best_weights() {
  if (!best_weights_.defined() || !state_.best_eval_loss || state_.best_step == state_.step) return;
  log::info("the result is step {}'s, whose validation loss of {:.4f} was the best", state_.best_step,
            *state_.best_eval_loss);
  trainer_.parameters().weights().copy_(best_weights_);
  trainer_.weights_changed();
  state_.eval_loss = state_.best_eval_loss;
}

int Loop::run() {
  try {
    return take_steps();
  } catch (const RolloutError& error) {
    if (state_.step == 0) throw;
    if (saved_step_ != state_.step) save();
    trainer_.agree_on_signal(0);  // A rank that failed now would end the first one before it had finished saving.
    throw Error("{}. The checkpoint of step {} is saved, and {} continues from it", error.what(), state_.step,
                spell("resume"));
  }
}

int Loop::take_steps() {
  // A signal here needs no checkpoint: either no step has been taken, or the run has just been restored from one.
  if (state_.step == 0 && settings_.validates_start && hooks_.validate) {
    if (const int signal = validate(); signal != 0) return signal;
  } else if (state_.validation_pending) {
    if (const int signal = finish_step(); signal != 0) return signal;
  }

  const auto due = [&](int64_t every) { return every > 0 && state_.step % every == 0; };
  Progress progress("step", settings_.steps, Progress::Unit::kItems, state_.step);
  Stopwatch since_save;
  while (!finished()) {
    const std::string note = take_step();
    progress.update(state_.step, note);
    state_.validation_pending = hooks_.validate && (due(settings_.eval_every) || finished());
    if (const int signal = finish_step(); signal != 0) {
      save();
      return signal;
    }
    if (settings_.steps_per_rollout > 1 && !due(settings_.steps_per_rollout) && !finished()) continue;
    // Signals and clocks are each rank's own, but all must stop and save at one step.
    const bool overdue = settings_.save_every == 0 && since_save.seconds() > kSecondsBetweenSaves;
    const Tensor agreed = at::tensor({hooks_.signal(), overdue ? 1 : 0});
    trainer_.groups().all.all_reduce_max(agreed);
    auto signal = agreed[0].item<int>();
    const bool save_is_due = due(settings_.save_every) || agreed[1].item<bool>();
    // After a skipped step the weights may be the cause, and a checkpoint of them would displace a good one.
    if (finished() ? settings_.ends_with_checkpoint : signal != 0 || (save_is_due && state_.skipped_in_a_row == 0)) {
      save();
      since_save = {};
      // A signal that came during the save shouldn't have to wait for another step and another save.
      if (signal == 0) signal = trainer_.agree_on_signal(hooks_.signal());
    }
    if (signal != 0 && !finished()) return signal;
  }
  if (state_.updates == 0)
    throw Error("every step overflowed fp16, so nothing was learned; lower the initial loss scale");
  take_best_weights();
  return 0;
}

}  // namespace graft::train
