#include "base/log.h"
#include "cli/commands.h"
#include "cli/fine_tuning.h"
#include "cli/train_export.h"

namespace graft::cli {

int train_command(Arguments arguments) {
  TrainOptions options;
  const Usage usage{"train", "Fine-tunes a model with LoRA, QLoRA, DoRA, QDoRA or in full.",
                    "graft train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --output runs/first"};
  if (!parse_options(usage, options.all(), arguments, TrainOptions::precedences())) return 0;
  options.check();
  Outcome outcome = run_on_ranks<FineTuning>(usage, options, arguments);
  // The run is gone by now, so the export has the memory to itself.
  if (!outcome.text.empty() && !options.export_target.empty() && !options.dry_run) {
    log::info("saved {}; exporting it", options.output);
    const std::string folder = export_finished_run(options.export_target, options.output).string();
    outcome.json["export"] = folder;
    outcome.text += fmt::format("\nExported to {}", folder);
  }
  return outcome.print(options.json);
}

}  // namespace graft::cli
