#include "frontends/torchtune/observers.h"

#include "base/log.h"
#include "base/progress.h"
#include "frontends/torchtune/metric_log.h"
#include "model/adapters/merging.h"
#include "model/adapters/saving.h"
#include "workflows/host.h"

namespace graft::torchtune {
namespace {

// Works out how much disk space the rest of a run takes.
class DiskNeeds {
 public:
  DiskNeeds(const Recipe& recipe, workflows::Plan& plan, const OutputFolder& output, const EpochWriter& writer,
            int64_t steps_per_epoch)
      : recipe_(recipe), plan_(plan), output_(output), steps_per_epoch_(steps_per_epoch) {
    constexpr int64_t kStateBytesPerParameter = 12;  // The weight and AdamW's two moments, in fp32.
    int64_t in_model = 0;
    for (const model::MergedTensor& tensor : model::merge(plan.model.decoder, plan.model.adapter).tensors)
      in_model += c10::multiply_integers(tensor.shape);
    int64_t in_adapter = 0;
    for (const auto& [name, tensor] : model::adapter_tensors(plan.model.decoder, plan.model.adapter))
      in_adapter += tensor.defined() ? tensor.numel() : 0;
    epoch_bytes_ = writer.bytes(in_model, in_adapter);
    state_bytes_ = kStateBytesPerParameter * (plan.model.peft ? in_adapter : in_model);
  }

  // Throws an InputError if the run can't finish, and warns if it can't stop to resume later.
  void check() const {
    std::error_code unknown;
    const fs::space_info space = fs::space(recipe_.epochs_dir, unknown);
    if (unknown || space.capacity == 0) return;  // Some network file systems give no figures.
    const auto available = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
    if (const int64_t needed = most_bytes_added({}); needed > available) {
      throw InputError(
          "output_dir: {} has {} free, but the run needs {} ({} for each epoch, and {} for the state, twice while it "
          "is replaced); choose a larger disk, or fewer epochs",
          recipe_.epochs_dir.string(), format_bytes(available), format_bytes(needed), format_bytes(epoch_bytes_),
          format_bytes(state_bytes_));
    }
    if (const int64_t needed = most_bytes_added(plan_.loop.steps - 1); needed > available) {
      log::warn("output_dir: {} has {} free, which is enough to finish; but stopping to resume later may need {}",
                recipe_.epochs_dir.string(), format_bytes(available), format_bytes(needed));
    }
  }

 private:
  int64_t bytes_of_epochs_until(int64_t step) const {
    int64_t bytes = 0;
    for (int64_t epoch = plan_.start.steps_done() / steps_per_epoch_; epoch < step / steps_per_epoch_; ++epoch)
      bytes += output_.has_saved(epoch) ? 0 : epoch_bytes_;
    return bytes;
  }

  // The most that the rest of the run adds to the disk at any time, if it saves its state once more at `extra_save`.
  int64_t most_bytes_added(std::optional<int64_t> extra_save) const {
    const int64_t steps = plan_.loop.steps;
    const int64_t save_every = plan_.loop.save_every;
    const int64_t regular_saves = (steps - 1) / save_every;  // No state is saved after the last step.
    const int64_t regular_saves_left = std::max<int64_t>(regular_saves - plan_.start.steps_done() / save_every, 0);
    const int64_t saves_left = regular_saves_left + (extra_save ? 1 : 0);
    const int64_t states_on_disk = plan_.start.checkpoint ? 1 : 0;
    const auto added_state_bytes = [&](int64_t most_states) {
      return (std::min(states_on_disk + saves_left, most_states) - states_on_disk) * state_bytes_;
    };
    // A new state is whole before the old one is removed, so there are two during a save.
    const int64_t during_last_save =
        bytes_of_epochs_until(extra_save.value_or(regular_saves * save_every)) + added_state_bytes(2);
    const int64_t at_the_end = bytes_of_epochs_until(steps) + added_state_bytes(1);
    return std::max(during_last_save, at_the_end);
  }

  const Recipe& recipe_;
  const workflows::Plan& plan_;
  const OutputFolder& output_;
  int64_t steps_per_epoch_;
  int64_t epoch_bytes_ = 0;
  int64_t state_bytes_ = 0;
};

// Every rank must call it, and `write` is called on each: with the folder to fill on rank 0, and with "" elsewhere.
void save_epoch(const Recipe& recipe, const OutputFolder& output, int64_t epoch, const parallel::Group& all,
                const std::function<void(const fs::path&)>& write) {
  const fs::path folder = epoch_folder(recipe, epoch);
  // Ranks that don't share the output folder would disagree on has_saved, so they follow rank 0.
  if (workflows::max_over_ranks(all.rank() == 0 && output.has_saved(epoch) ? 1 : 0, all) != 0)
    return log::info("{} was saved by an earlier start of this run, and stays", folder.string());
  if (all.rank() > 0) return write({});
  const Stopwatch watch;
  log::info("Starting checkpoint save...");
  output.save(epoch, write);
  report_epoch(folder);
  log::info("Checkpoint saved in {:.2f} seconds.", watch.seconds());
}

}  // namespace

workflows::Observer epoch_saver(const Recipe& recipe, workflows::Plan& plan, const OutputFolder& output,
                                const EpochWriter& writer, int64_t steps_per_epoch, const parallel::Group& all) {
  const auto before_steps = [&, needs = DiskNeeds(recipe, plan, output, writer, steps_per_epoch)] {
    if (all.rank() > 0) return;
    output.remove_unfinished_epoch();
    needs.check();
    output.open();
  };
  const auto after_step = [&, steps_per_epoch](const train::Trainer& trainer, int64_t step) {
    if (step % steps_per_epoch != 0) return;
    save_epoch(recipe, output, step / steps_per_epoch - 1, all,
               [&](const fs::path& folder) { writer.write(folder, plan.model, trainer); });
  };
  const auto on_success = [&] {
    if (!plan.model.peft || recipe.adapter_only) return;
    log::info("{0} is the merged model, and {0}/{1} is the adapter alone",
              epoch_folder(recipe, recipe.epochs - 1).string(), formats::kAdapterSubfolder);
  };
  return {.before_steps = before_steps, .after_step = after_step, .on_success = on_success};
}

workflows::Observer metric_logger(const Recipe& recipe, const workflows::Plan& plan, int64_t steps_per_epoch,
                                  int64_t ranks) {
  const auto metrics = std::make_shared<std::optional<MetricLog>>();
  const auto on_metrics = [&recipe, &plan, metrics, steps_per_epoch, ranks](const Json& line) {
    const int64_t step = line.at("step");
    if (line.contains("eval_loss")) return (*metrics)->write(step, {{"val_loss", line["eval_loss"]}});
    // This is the label of torchtune's progress bar, which people look for in a pod's log.
    if (!log::is_terminal())
      log::info("{}|{}|Loss: {}", (step - 1) / steps_per_epoch + 1, step, python_text(line.at("loss")));
    if (step % recipe.log_every != 0) return;
    const double tokens_per_second = line.at("trained_tokens").get<double>() / line.at("seconds").get<double>();
    Json values = {{"loss", line.at("loss")}};
    if (recipe.kind.learning == Learning::kDistillation)
      values.update({{"class_loss", line.at("class_loss")}, {"kd_loss", line.at("kd_loss")}});
    values["lr"] = plan.loop.update(step, step).lr;  // torchtune logs the next step's rate.
    values["tokens_per_second_per_gpu"] = tokens_per_second / static_cast<double>(ranks);
    if (recipe.kind.learning == Learning::kDpo) {
      for (const char* name : {"rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"})
        values[name] = line.at(name);
      values.update({{"log_probs/rejected", line.at("logps/rejected")}, {"log_probs/chosen", line.at("logps/chosen")}});
    }
    if (recipe.optimizer.clip > 0) values["grad_norm"] = line.at("grad_norm");
    (*metrics)->write(step, values);
  };
  return {.before_steps = [&recipe, metrics] { metrics->emplace(recipe); }, .on_metrics = on_metrics};
}

}  // namespace graft::torchtune
