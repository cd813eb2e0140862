#include <malloc.h>
#include <unistd.h>

#include "base/log.h"
#include "base/plural.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/positional.h"
#include "cli/ranks.h"
#include "cli/serve_shutdown.h"
#include "parallel/world.h"
#include "workflows/serve/serve.h"

namespace graft::cli {

int serve_command(Arguments arguments) {
  workflows::ServeSpec spec;
  const Options options = spec.options();
  const Usage usage{"serve", "Serves MODEL, which is short for --model MODEL, and its adapters over OpenAI's API.",
                    "graft serve HuggingFaceTB/SmolLM2-135M-Instruct --lora-modules first=runs/first",
                    "model lora-modules host port api-key"};
  if (!parse_options(usage, options, with_positional_as("model", arguments, options))) return 0;
  spec.check();
  // glibc reserves 64 MiB of address space for each of up to eight heaps a core, one for each thread that allocates.
  if (address_space_left()) mallopt(M_ARENA_MAX, 2);

  const int64_t ranks = spec.tensor_parallel_size;
  if (const auto status = ranks > 1 ? launch_ranks(usage.command, arguments, ranks) : std::nullopt) return *status;
  const parallel::Launch launch = ranks > 1 ? parallel::detect_launch() : parallel::Launch();
  if (launch.size != ranks)
    throw InputError("--tensor-parallel-size is {}, but the launcher started {}", ranks, counted(launch.size, "rank"));
  const parallel::World world(launch, launch.size, _exit);
  workflows::serve(
      spec, {launch, world.groups(), signal_listener()}, [&](server::Server& server, infer::Engine& engine) {
        const ShutdownOnSignal shutdown(server, engine, spec.drain_time());
        const std::string host = spec.host.find(':') == std::string::npos ? spec.host : "[" + spec.host + "]";
        log::info("Serving {} at http://{}:{}", spec.server_settings().model_names[0], host, server.port());
        engine.run();
      });
  return 0;
}

}  // namespace graft::cli
