#include <malloc.h>

#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "cli/adapter_base.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/positional.h"
#include "cli/serve_options.h"
#include "cli/serve_shutdown.h"
#include "cli/tuned_model.h"
#include "infer/model.h"
#include "model/identity.h"
#include "model/loading.h"
#include "model/sharding.h"
#include "ops/cuda/device.h"
#include "parallel/world.h"

namespace graft::cli {
namespace {

using kernels::kPageTokens;

constexpr int64_t kUsualCacheBytes = int64_t{4} << 30;  // On a CPU, which has the memory to share with other programs.

// What the ranks have in common.
struct Base {
  ModelFolders folders;
  bool nf4 = false;
  formats::WeightsIdentity weights;
};

// A GPU keeps a quarter of what is free for adapters and activations.
int64_t usual_cache_bytes(at::Device device, const parallel::Launch& launch) {
  if (device.is_cuda()) return ops::cuda::memory_of(device).free / 4 * 3;
  return std::min(
      {kUsualCacheBytes, usable_memory() / 4 / launch.local_size, address_space_left().value_or(INT64_MAX) / 4});
}

// Sizes the cache, and returns the context that it allows.
int64_t make_cache(infer::Model& model, const ServeOptions& options, int64_t usual_bytes,
                   const parallel::Group& group) {
  const int64_t positions = model.config().max_positions;
  const int64_t wanted = options.max_model_len.value_or(positions);
  if (wanted > positions) throw InputError("--max-model-len {}: the model has only {} positions", wanted, positions);
  const int64_t bytes =
      options.kv_cache_memory.empty() ? usual_bytes : parse_size(options.kv_cache_memory, "--kv-cache-memory-bytes");
  const int64_t row_pages = kernels::ceil_div(wanted, kPageTokens);
  const Tensor negated = at::tensor(-(bytes / model.page_bytes()));
  group.largest(negated);
  const int64_t pages = -negated.item<int64_t>();
  if (pages < (options.max_model_len ? row_pages : 1)) {
    throw InputError(
        "a row of {} tokens needs a cache of {}, not {}; raise --kv-cache-memory-bytes or lower "
        "--max-model-len",
        wanted, format_bytes(row_pages * model.page_bytes()), format_bytes(bytes));
  }
  if (pages < row_pages) {
    log::warn("the cache holds {} tokens, so that is the context, not the model's {}; --kv-cache-memory-bytes sets it",
              pages * kPageTokens, wanted);
  }
  // Room for a full batch, and as much again for prefixes.
  const int64_t used_pages = std::min(pages, 2 * row_pages * options.limits.running);
  try {
    model.make_cache(used_pages);
  } catch (const c10::Error&) {
    throw InputError("there isn't the memory for a cache of {}; lower --kv-cache-memory-bytes",
                     format_bytes(used_pages * model.page_bytes()));
  }
  return std::min(wanted, pages * kPageTokens);
}

// The last part of MODEL: "first" for runs/first/, and for "." inside that folder.
std::string folder_name(const std::string& model) {
  fs::path path = (fs::is_directory(model) ? fs::absolute(model) : fs::path(model)).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

server::Settings server_settings(const ServeOptions& options, const Base& base) {
  server::Settings settings = options.server_settings();
  settings.drain = drain_time(std::chrono::seconds(options.shutdown_timeout));
  if (options.served_model_names.empty()) settings.default_alias = folder_name(options.model);
  if (base.folders.adapter) {  // The run takes MODEL's names, so its base needs another.
    const bool run_is_named_base =
        settings.default_alias == "base" || std::ranges::count(settings.model_names, "base") > 0;
    settings.default_adapter = settings.model_names[0];
    settings.model_names = {run_is_named_base ? "untuned" : "base"};
  }
  settings.model_root = base.folders.adapter ? base.folders.base_folder.string() : options.model;
  settings.load_text = [&](const fs::path& adapter) {
    ModelText text = load_model_text(base.folders.base_folder, adapter, options.text);
    server::Text served{std::move(text.format), std::move(text.stops)};
    if (options.generation_config == "auto") {
      for (const fs::path& folder : {base.folders.base_folder, adapter}) served.defaults.update_from(folder);
    }
    return served;
  };
  settings.warning_about = [&](const fs::path& adapter) {
    return check_adapter_base(adapter, {base.folders.base_folder.string(), base.weights, base.nf4,
                                        !options.quantization.empty(), options.allow_different_base});
  };
  return settings;
}

void answer_until_stopped(server::Server& server, infer::Engine& engine, const ServeOptions& options) {
  const ShutdownOnSignal shutdown(server, engine, std::chrono::seconds(options.shutdown_timeout));
  const std::string host = options.host.find(':') == std::string::npos ? options.host : "[" + options.host + "]";
  log::info("Serving {} at http://{}:{}", options.server_settings().model_names[0], host, server.port());
  engine.run();
}

void serve(ServeOptions& options, Compute& compute, const parallel::Launch& launch, const parallel::Group& group) {
  Base base{ModelFolders(options.model, "")};
  std::optional<server::Server> server;
  std::vector<std::pair<std::string, fs::path>> adapters;
  if (group.rank() == 0) {
    server.emplace(server_settings(options, base));
    adapters = options.adapters();
  }
  if (base.folders.adapter) {  // A run is served under the model's names, beside its base.
    for (const std::string& name : options.server_settings().model_names)
      adapters.emplace_back(name, base.folders.adapter_folder);
  }

  compute.usual_threads = launch.threads();
  compute.local_rank = launch.local_rank;
  const auto backend = compute.start(Work::kGeneration);
  model::Decoder whole = model::load_decoder(base.folders.base_folder);
  model::check_layout(whole.config, group.size(), group.size());
  base.nf4 = base.folders.is_nf4(whole.config, options.quantization);
  base.weights = model::identify(whole);
  infer::Model model(std::move(whole), *backend, group,
                     {.nf4 = base.nf4,
                      .fully_sharded = options.fully_sharded_loras,
                      .adapters = {options.enable_lora_bias, options.max_lora_rank},
                      .copies_weights = true});
  options.limits.context = make_cache(model, options, usual_cache_bytes(backend->device(), launch), group);
  if (!server) {
    const InterruptGuard the_first_rank_decides;
    return model.follow();
  }

  infer::Engine engine(model, options.limits);
  log::info("{}, {} threads; a cache of {} tokens in {}; a context of {}", backend->description(),
            compute.thread_count(), model.pages() * kPageTokens, format_bytes(model.pages() * model.page_bytes()),
            options.limits.context);
  server->start(engine, adapters);
  answer_until_stopped(*server, engine, options);
  model.dismiss_followers();
}

}  // namespace

int serve_command(Arguments arguments) {
  ServeOptions chosen;
  Compute compute;
  Options options;
  chosen.declare(options);
  compute.declare(options);
  const Usage usage{"serve", "Serves MODEL, which is short for --model MODEL, and its adapters over OpenAI's API.",
                    "graft serve HuggingFaceTB/SmolLM2-135M-Instruct --lora-modules first=runs/first"};
  if (!parse_options(usage, options, with_positional_as("model", arguments, options))) return 0;
  chosen.check();
  // glibc reserves 64 MiB of address space for each of up to eight heaps a core, one for each thread that allocates.
  if (address_space_left()) mallopt(M_ARENA_MAX, 2);

  std::vector<std::string> command = {usage.command};
  command.insert(command.end(), arguments.begin(), arguments.end());
  if (chosen.tensor_parallel_size > 1) {
    if (const auto status = parallel::start_local_ranks(chosen.tensor_parallel_size, command)) return *status;
  }
  const parallel::Launch launch = chosen.tensor_parallel_size > 1 ? parallel::detect_launch() : parallel::Launch();
  if (launch.size != chosen.tensor_parallel_size) {
    throw InputError("--tensor-parallel-size is {}, but the launcher started {} ranks", chosen.tensor_parallel_size,
                     launch.size);
  }
  const parallel::World world(launch, launch.size);
  serve(chosen, compute, launch, world.groups().tensor);
  return 0;
}

}  // namespace graft::cli
