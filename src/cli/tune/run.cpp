#include "frontends/torchtune/run.h"
#include "base/error.h"
#include "cli/ranks.h"
#include "cli/tune/commands.h"
#include "cli/tune/invocation.h"

namespace graft::cli::tune {

int run_command(Arguments arguments) {
  const Invocation invocation = read_invocation(arguments);
  const torchtune::Recipe& recipe = invocation.recipe;
  if (recipe.kind.distributed) {
    for (const auto& [name, value] : invocation.torchrun.for_launcher(environment()))
      setenv(name.c_str(), value.c_str(), 1);
    const parallel::CountGpus count_gpus = recipe.wants_gpu ? workflows::Compute::gpu_count : nullptr;
    if (const auto status = launch_ranks("run", arguments, std::nullopt, count_gpus)) return *status;
  } else if (const std::string nodes = environment()["PET_NNODES"];
             (!nodes.empty() && nodes != "1") || parallel::detect_launch().size > 1) {
    throw InputError("{} was started as several processes, which would each train a copy; use the distributed recipe",
                     recipe.kind.name);
  }
  const parallel::Launch launch = parallel::detect_launch();
  const auto train = [&](const workflows::Host& host) { return torchtune::run_recipe(recipe, host); };
  return print_rank_outcome(launch, train_as_rank(launch, recipe.tensor_parallel_size, train), /*as_json=*/false);
}

}  // namespace graft::cli::tune
