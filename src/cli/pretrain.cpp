#include "cli/commands.h"
#include "cli/pretraining.h"

namespace graft::cli {

int pretrain_command(Arguments arguments) {
  PretrainOptions options;
  const Usage usage{"pretrain", "Trains a model on an indexed corpus, with Megatron's loop and flags.",
                    "graft pretrain --model openai-community/gpt2 --from-scratch --data-path corpus --output runs/gpt "
                    "--micro-batch-size 4 --train-iters 1000 --lr 6e-4"};
  if (!parse_options(usage, options.all(), arguments, PretrainOptions::precedences())) return 0;
  options.check();
  return run_on_ranks<Pretraining>(usage, options, arguments).print(options.json);
}

}  // namespace graft::cli
