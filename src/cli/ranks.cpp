#include "cli/ranks.h"

#include <unistd.h>

#include "cli/interrupt.h"
#include "cli/printing.h"
#include "parallel/world.h"
#include "workflows/host.h"

namespace graft::cli {

std::optional<int> launch_ranks(const std::string& command, Arguments arguments, std::optional<int64_t> nproc,
                                const parallel::CountGpus& count_gpus) {
  std::vector<std::string> words = {command};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return parallel::start_local_ranks(nproc, words, count_gpus);
}

std::optional<int> launch_ranks(const std::string& command, Arguments arguments, const workflows::RunSpec& spec) {
  const auto count_gpus = [&] { return spec.compute.may_use_gpu() ? workflows::Compute::gpu_count() : 0; };
  return launch_ranks(command, arguments, spec.nproc, count_gpus);
}

workflows::Outcome train_as_rank(const parallel::Launch& launch, int64_t tensor_parallel_size,
                                 const std::function<workflows::Outcome(const workflows::Host&)>& train) {
  const parallel::World world(launch, tensor_parallel_size, _exit);
  return train({launch, world.groups(), signal_listener(InterruptGuard::ClosedPipe::kStops)});
}

int print_rank_outcome(const parallel::Launch& launch, const workflows::Outcome& outcome, bool as_json) {
  return launch.rank > 0 && outcome.stop_signal == 0 ? 0 : print_outcome(outcome, as_json);
}

}  // namespace graft::cli
