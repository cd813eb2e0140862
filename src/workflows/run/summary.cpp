#include "workflows/run/summary.h"

#include "base/plural.h"
#include "base/progress.h"
#include "base/spelling.h"

namespace graft::workflows {
namespace {

void add_verdict(const train::Verdict& verdict, const std::string& output, Report& report) {
  using Kind = train::Verdict::Kind;
  const std::string rise = fmt::format("rose from {:.4f} to {:.4f}", verdict.start_loss, verdict.end_loss);
  report.json["worse_than_start"] = verdict.kind != Kind::kNoWorse;
  switch (verdict.kind) {
    case Kind::kNoWorse:
      return;
    case Kind::kWorseOnValidation:
      report.text =
          fmt::format("The run ended worse than it began: the validation loss {}. Try {}, fewer {} or more data.\n{}",
                      rise, spell("patience"), spell("epochs"), report.text);
      return;
    case Kind::kWorseOnTraining:
      report.text = fmt::format(
          "The run ended worse than it began: the loss on its first rows {}. Try a lower learning rate.\n{}", rise,
          report.text);
      return;
    case Kind::kDiverged:
      throw Error(
          "the run ended far worse than it began: the loss on its first rows {}. Its weights were saved, but are of no "
          "use; start again with a lower {}",
          rise, spell("lr"));
    case Kind::kStartIsBest:
      throw Error(
          "nothing was learned: the validation loss was {:.4f} at the start, and the same or worse after it, so {} "
          "holds the starting weights. Try a lower {}, a smaller {} or a larger {}",
          verdict.start_loss, output, spell("lr"), spell("eval-every"), spell("patience"));
  }
}

}  // namespace

Report describe_plan(const Plan& plan, parallel::Groups groups) {
  const train::MemoryPlan& memory = plan.memory;
  Report report = plan.description;
  report.json.update({{"steps", plan.loop.steps},
                      {"trained_parameters", memory.trained_parameters},
                      {"micro_batch_tokens", memory.micro_batch_tokens},
                      {"recomputed_blocks", memory.recomputed_blocks},
                      {"prepares_weights", memory.prepares_weights},
                      {"planned_memory_bytes", memory.peak_bytes()},
                      {"precision", plan.spec.compute.precision}});
  report.text += fmt::format("trains:  {} parameters, in micro-batches of up to {}, recomputing {} of {}\n",
                             memory.trained_parameters, counted(memory.micro_batch_tokens, "token"),
                             memory.recomputed_blocks, counted(plan.model.decoder.config.blocks, "block"));
  if (groups.all.size() > 1) {
    report.text += fmt::format("ranks:   {}: tensor parallel {} (overlap {}), data parallel {}{}; below, for each\n",
                               groups.all.size(), groups.tensor.size(), plan.spec.overlap, groups.data.size(),
                               plan.shards_over(groups) != nullptr ? " (fully sharded)" : "");
  }
  report.text += fmt::format(
      "memory:  {} at the peak, of {} (frozen {}, trained {}, activations {}, {}{}program {})\n",
      format_bytes(memory.peak_bytes()), format_bytes(plan.memory_budget), format_bytes(memory.frozen_bytes),
      format_bytes(memory.trained_bytes), format_bytes(memory.activation_bytes),
      memory.gathered_bytes > 0 ? fmt::format("gathered {}, ", format_bytes(memory.gathered_bytes)) : "",
      memory.cache_bytes > 0 ? fmt::format("rollouts {}, ", format_bytes(memory.cache_bytes)) : "",
      format_bytes(memory.program_bytes));
  report.text +=
      fmt::format("compute: {}, {}", plan.backend->description(), counted(plan.spec.compute.thread_count(), "thread"));
  return report;
}

Report summarize_run(const Plan& plan, parallel::Groups groups, const RunResult& result) {
  const train::Loop::State& state = result.state;
  const std::string& output = plan.spec.output;
  const std::string folder = plan.spec.wording.result_folder.value_or(output);
  Report report{.json = describe_plan(plan, groups).json};
  report.json.update({{"output", output},
                      {"steps", state.step},
                      {"loss", state.loss},
                      {"parameters_on_ranks", result.parameters_on_ranks}});
  if (plan.start.continues_output && state.step == plan.start.steps_done()) {
    report.text = fmt::format("Nothing was left to train: {} had already taken its {}. Loss {:.4f}", folder,
                              counted(state.step, "step"), state.loss);
  } else {
    report.text = fmt::format("Saved {} after {}: loss {:.4f}", folder, counted(state.step, "step"), state.loss);
  }
  if (state.eval_loss) {
    report.json["eval_loss"] = *state.eval_loss;
    report.text += fmt::format(", validation loss {:.4f}", *state.eval_loss);
  }
  if (state.start_eval_loss) {
    report.json["start_eval_loss"] = *state.start_eval_loss;
    report.text += fmt::format(" ({:.4f} at the start)", *state.start_eval_loss);
  }
  if (const std::string& name = plan.loop.headline; state.eval_headline) {
    report.json["eval_" + name] = *state.eval_headline;
    report.text += fmt::format(", validation {} {:.3f}", name, *state.eval_headline);
    if (state.start_eval_headline) {
      report.json["start_eval_" + name] = *state.start_eval_headline;
      report.text += fmt::format(" ({:.3f} at the start)", *state.start_eval_headline);
    }
  }
  if (result.test_loss) {
    report.json["test_loss"] = *result.test_loss;
    report.text += fmt::format(", test loss {:.4f}", *result.test_loss);
  }
  if (state.updates < state.step)
    report.text += fmt::format(", {} skipped", counted(state.step - state.updates, "step"));
  report.json["peak_memory_bytes"] = result.peak_memory_bytes;
  report.text += ", peak memory " + format_bytes(result.peak_memory_bytes);
  add_verdict(result.verdict, output, report);
  return report;
}

}  // namespace graft::workflows
