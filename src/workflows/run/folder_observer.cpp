#include "workflows/run/folder_observer.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "options/option_file.h"
#include "workflows/run/card_results.h"
#include "workflows/run/execute.h"
#include "workflows/run/folder.h"

namespace graft::workflows {
namespace {

// Refuses a disk that is too small before training starts, rather than at the first checkpoint.
void check_disk_space(const Plan& plan) {
  const RunSpec& spec = plan.spec;
  std::error_code unknown;
  const fs::space_info space = fs::space(spec.output, unknown);
  if (unknown || space.capacity == 0) return;  // Some network file systems give no figures.
  const auto available = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));

  constexpr int64_t kBytesPerWeight = 4;
  constexpr int64_t kAdamMoments = 2;
  const int64_t result_bytes = plan.memory.trained_parameters * kBytesPerWeight;
  const int64_t best_weights_bytes = plan.loop.patience > 0 ? result_bytes : 0;
  const int64_t checkpoint_bytes = result_bytes + kAdamMoments * result_bytes + best_weights_bytes;
  const bool resumes = plan.start.checkpoint.has_value();
  if (!resumes && available < result_bytes + checkpoint_bytes) {
    throw InputError("{}: has {} free, but the result and one checkpoint need {}; choose a larger disk",
                     spell("output", spec.output), format_bytes(available),
                     format_bytes(result_bytes + checkpoint_bytes));
  }
  // A new checkpoint is written before the oldest is removed. A resumed run already has its older ones.
  const int64_t added_checkpoints = resumes ? 1 : spec.keep + 1;
  if (const int64_t needed = result_bytes + added_checkpoints * checkpoint_bytes; available < needed) {
    log::warn("{} has {} free, but the result and the checkpoints may need {}", spec.output, format_bytes(available),
              format_bytes(needed));
  }
}

// Clears away the checkpoints that the run doesn't continue from. The folder must be locked.
void clear_unused_checkpoints(const Plan& plan) {
  const RunSpec& spec = plan.spec;
  const Start& start = plan.start;
  const train::Checkpoints checkpoints(spec.output, spec.keep);
  if (checkpoints.steps() != start.checkpoints_seen) {
    throw InputError("{}: another run saved a checkpoint there while this one started; start again",
                     spell("output", spec.output));
  }
  if (spec.state_only && !spec.resume) {
    for (const int64_t step : start.checkpoints_seen) fs::remove_all(checkpoints.folder_of(step));
  }
  // This comes before any write, because an unfinished checkpoint may be what fills the disk.
  checkpoints.set_aside_after(start.steps_done());
  if (spec.resume && !start.checkpoint && !start.checkpoints_seen.empty())
    log::warn("no checkpoint in {} is whole, so the run starts again from step 1", spec.output);
}

void write_first_files(const Plan& plan, RunFolder& folder) {
  const RunSpec& spec = plan.spec;
  const std::optional<train::Checkpoint>& checkpoint = plan.start.checkpoint;
  folder.start_metrics_after(plan.start.steps_done(),
                             /*validates_again=*/!checkpoint || train::awaits_validation(*checkpoint));
  if (spec.state_only) return write_file(fs::path(spec.output) / "run.yaml", plan.files.run_yaml);
  // run.yaml names this copy of the template, so a run that is killed must have it too.
  const Files& files = plan.files.tokenizer_and_config;
  if (const auto copy = files.find(kTemplateFile);
      copy != files.end() && spec.recorded_instead.contains("chat-template"))
    folder.write_unless_edited(copy->first, copy->second);
  folder.replace("run.yaml", plan.files.run_yaml);
}

Files files_to_save(const Plan& plan) {
  Files files = plan.files.all();
  files["README.md"] = card_with_results(plan.files.model_card, plan.spec.output, plan.loop.patience > 0);
  return files;
}

void write_checkpoint_files(const Plan& plan, const fs::path& checkpoint_folder) {
  for (const auto& [name, bytes] : files_to_save(plan)) {
    fs::create_directories((checkpoint_folder / name).parent_path());
    write_file(checkpoint_folder / name, bytes);
  }
}

void write_result_files(const Plan& plan, const RunFolder& folder) {
  constexpr const char* kAdapterConfig = "adapter_config.json";
  for (const auto& [name, bytes] : files_to_save(plan)) folder.write_unless_edited(name, bytes);
  // The adapter's config must match its weights, so an edited one can't stay. The last checkpoint has the right one.
  const train::Checkpoints checkpoints(plan.spec.output, plan.spec.keep);
  if (const std::vector<int64_t> steps = checkpoints.steps(); plan.model.peft && !steps.empty())
    folder.replace(kAdapterConfig, read_file(checkpoints.folder_of(steps.front()) / kAdapterConfig));
}

}  // namespace

Observer folder_observer(const Plan& plan) {
  const auto opened = std::make_shared<std::optional<RunFolder>>();
  const auto on_start = [&plan, opened] {
    const Start& start = plan.start;
    RunFolder& folder =
        opened->emplace(plan.spec.output, start.continues_output ? start.checkpoint->files : Json::object());
    clear_unused_checkpoints(plan);
    if (!plan.spec.state_only) check_disk_space(plan);
    write_or_say_how_to_resume([&] { write_first_files(plan, folder); });
  };
  const auto on_metrics = [&plan, opened](const Json& line) {
    const Json completions = plan.rows.take_completions ? plan.rows.take_completions() : Json();
    write_or_say_how_to_resume([&] {
      if (!completions.is_null()) (*opened)->record_completions(completions);
      (*opened)->record(line);
    });
  };
  const auto on_save = [&plan, opened](const fs::path& into) {
    (*opened)->sync_metrics();
    into == plan.spec.output ? write_result_files(plan, **opened) : write_checkpoint_files(plan, into);
  };
  return {.on_start = on_start, .on_metrics = on_metrics, .on_save = on_save};
}

}  // namespace graft::workflows
