#include "workflows/pretrain/pretrain.h"
#include "cli/commands.h"
#include "cli/printing.h"
#include "cli/ranks.h"
#include "frontends/megatron/flags.h"
#include "frontends/megatron/iteration_log.h"
#include "workflows/run/run.h"

namespace graft::cli {

int pretrain_command(Arguments arguments) {
  megatron::Flags flags;
  bool json = false;
  const Options options =
      with_option(flags.options(), json_switch(json, "Print the result, or the plan, as JSON"), "load");
  const Usage usage{
      "pretrain", "Trains a model on an indexed corpus, with Megatron's loop and flags.",
      "graft pretrain --model openai-community/gpt2 --from-scratch --data-path corpus --output runs/gpt "
      "--micro-batch-size 4 --train-iters 1000 --lr 6e-4",
      "model from-scratch data-path output seq-length micro-batch-size global-batch-size train-iters lr resume"};
  if (!parse_options(usage, options, arguments, megatron::Flags::precedences())) return 0;
  const workflows::PretrainSpec spec = flags.spec();
  if (const auto status = launch_ranks(usage.command, arguments, spec.run)) return *status;

  const parallel::Launch launch = parallel::detect_launch();
  const workflows::Outcome outcome =
      train_as_rank(launch, spec.run.tensor_parallel_size, [&](const workflows::Host& host) {
        workflows::Plan plan = workflows::plan_pretraining(spec, host);
        return workflows::run(plan, host, {megatron::iteration_log(spec.log_interval, plan.loop.steps)});
      });
  return print_rank_outcome(launch, outcome, json);
}

}  // namespace graft::cli
