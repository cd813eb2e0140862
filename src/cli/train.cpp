#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/printing.h"
#include "cli/ranks.h"
#include "workflows/export/after_training.h"
#include "workflows/fine_tune/fine_tune.h"
#include "workflows/run/run.h"

namespace graft::cli {

int train_command(Arguments arguments) {
  workflows::FineTuneSpec spec;
  bool json = false;
  const Options options = with_option(spec.options(), json_switch(json, "Print the result, or the plan, as JSON"));
  const Usage usage{"train", "Fine-tunes a model with LoRA, QLoRA, DoRA, QDoRA or in full.",
                    "graft train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --output runs/first",
                    "model data output objective method lora-rank batch-size epochs lr eval-split resume dry-run"};
  if (!parse_options(usage, options, arguments, workflows::FineTuneSpec::precedences())) return 0;
  spec.check();
  if (const auto status = launch_ranks(usage.command, arguments, spec.run)) return *status;

  const parallel::Launch launch = parallel::detect_launch();
  workflows::Outcome outcome = train_as_rank(launch, spec.run.tensor_parallel_size, [&](const workflows::Host& host) {
    workflows::Plan plan = workflows::plan_fine_tuning(spec, host);
    return workflows::run(plan, host);
  });
  if (!spec.export_target.empty() && launch.rank == 0 && outcome.stop_signal == 0 && !spec.run.dry_run)
    workflows::export_finished_run(spec.export_target, spec.run.output, signal_listener(), outcome.report);
  return print_rank_outcome(launch, outcome, json);
}

}  // namespace graft::cli
