#include "workflows/serve/serve.h"

#include "base/log.h"
#include "base/plural.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "base/system.h"
#include "infer/model.h"
#include "kernels/cpu/simd.h"
#include "model/weights/identity.h"
#include "model/weights/loading.h"
#include "model/weights/sharding.h"
#include "ops/cuda/device.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/tuned_model.h"

namespace graft::workflows {
namespace {

using kernels::kPageTokens;

constexpr int64_t kUsualCacheBytes = int64_t{4} << 30;  // For a CPU, whose memory other programs need too.

// The base model, which every adapter is checked against.
struct Base {
  ModelFolders folders;
  bool nf4 = false;
  std::string_view four_bit_format;
  formats::WeightsIdentity weights;
};

// A GPU keeps a quarter of what is free for adapters and activations.
int64_t usual_cache_bytes(at::Device device, const parallel::Launch& launch) {
  if (device.is_cuda()) return ops::cuda::memory_of(device).free / 4 * 3;
  return std::min(
      {kUsualCacheBytes, usable_memory() / 4 / launch.local_size, address_space_left().value_or(INT64_MAX) / 4});
}

// Sizes the cache, and returns the context that it allows.
int64_t make_cache(infer::Model& model, const ServeSpec& spec, int64_t usual_bytes, const parallel::Group& group) {
  const int64_t positions = model.config().max_positions;
  const int64_t wanted = spec.max_model_len.value_or(positions);
  if (wanted > positions)
    throw InputError("{}: the model has only {} positions", spell("max-model-len", wanted), positions);
  const int64_t bytes =
      spec.kv_cache_memory.empty() ? usual_bytes : parse_size(spec.kv_cache_memory, spell("kv-cache-memory-bytes"));
  const int64_t row_pages = kernels::ceil_div(wanted, kPageTokens);
  // A recurrent model's states take up to half of the cache: one for each sequence, and as many again for snapshots.
  const int64_t state_bytes = model.state_bytes();
  const int64_t slots =
      state_bytes == 0
          ? 0
          : min_over_ranks(std::clamp<int64_t>(bytes / 2 / state_bytes, 1, 2 * spec.limits.running), group);
  const int64_t pages = min_over_ranks((bytes - slots * state_bytes) / std::max<int64_t>(model.page_bytes(), 1), group);
  if (pages < (spec.max_model_len ? row_pages : 1)) {
    throw InputError("a row of {} tokens needs a cache of {}, not {}; raise {} or lower {}", wanted,
                     format_bytes(row_pages * model.page_bytes() + slots * state_bytes), format_bytes(bytes),
                     spell("kv-cache-memory-bytes"), spell("max-model-len"));
  }
  if (pages < row_pages) {
    log::warn("the cache holds {} tokens, so that is the context, not the model's {}; {} sets it", pages * kPageTokens,
              wanted, spell("kv-cache-memory-bytes"));
  }
  // There is no use for more than a full batch, and as much again for cached prefixes.
  const int64_t used_pages = std::min(pages, 2 * row_pages * spec.limits.running);
  try {
    model.make_cache(used_pages, slots);
  } catch (const c10::Error&) {
    throw InputError("there isn't the memory for a cache of {}; lower {}",
                     format_bytes(used_pages * model.page_bytes() + slots * state_bytes),
                     spell("kv-cache-memory-bytes"));
  }
  return std::min(wanted, pages * kPageTokens);
}

// Returns the last part of the model's name: "first" for runs/first/, and for "." inside that folder.
std::string folder_name(const std::string& model) {
  fs::path path = (fs::is_directory(model) ? fs::absolute(model) : fs::path(model)).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

server::Settings server_settings(const ServeSpec& spec, const Base& base) {
  server::Settings settings = spec.server_settings();
  if (spec.served_model_names.empty()) settings.default_alias = folder_name(spec.model);
  if (base.folders.peft) {  // The run takes the model's names, so its base needs another.
    const bool run_is_named_base =
        settings.default_alias == "base" || std::ranges::count(settings.model_names, "base") > 0;
    settings.default_adapter = settings.model_names[0];
    settings.model_names = {run_is_named_base ? "untuned" : "base"};
  }
  settings.model_root = base.folders.peft ? base.folders.base_folder.string() : spec.model;
  settings.load_text = [&](const fs::path& adapter) {
    ModelText text = load_model_text(base.folders.base_folder, adapter, spec.text);
    server::Text served{std::move(text.format), std::move(text.stops)};
    if (spec.generation_config == "auto") {
      for (const fs::path& folder : {base.folders.base_folder, adapter}) served.defaults.update_from(folder);
    }
    return served;
  };
  settings.warning_about = [&](const fs::path& adapter) {
    return check_adapter_base(adapter, {base.folders.base_folder.string(), base.weights, base.nf4,
                                        !spec.quantization.empty(), spec.allow_different_base, base.four_bit_format});
  };
  return settings;
}

}  // namespace

void serve(ServeSpec spec, const Host& host, const RunUntilStopped& run_until_stopped) {
  const parallel::Group& group = host.groups.tensor;
  Base base{ModelFolders(spec.model, "")};
  std::optional<server::Server> server;
  std::vector<std::pair<std::string, fs::path>> adapters;
  if (group.rank() == 0) {
    server.emplace(server_settings(spec, base));
    adapters = spec.adapters();
  }
  if (base.folders.peft) {  // A run is served under the model's names, beside its base.
    for (const std::string& name : spec.server_settings().model_names)
      adapters.emplace_back(name, base.folders.adapter_folder);
  }

  spec.compute.place_on(host.launch);
  const bool may_round =
      spec.compute.precision == "auto" && spec.compute.kernels == "fused" && kernels::cpu::int16_is_faster();
  const auto backend = spec.compute.start(Work::kGeneration);
  model::Decoder whole = load_base(base.folders.base_folder);
  model::check_layout(whole, group.size(), group.size());
  base.nf4 = base.folders.is_nf4(whole.config, spec.quantization);
  base.four_bit_format = four_bit_format_of(base.folders.base_folder);
  base.weights = model::identify(whole);
  infer::Model model(std::move(whole), {}, *backend, group,
                     {.nf4 = base.nf4,
                      .fully_sharded = spec.fully_sharded_loras,
                      .adapters = {spec.enable_lora_bias, spec.max_lora_rank},
                      .copies_weights = true,
                      .interleaves_weights = may_round && backend->device().is_cpu()});
  spec.limits.context = make_cache(model, spec, usual_cache_bytes(backend->device(), host.launch), group);
  if (!server) {
    const StopSignal ignored = host.listen_for_stop();  // Rank 0 decides when to stop.
    return model.follow();
  }

  infer::Engine engine(model, spec.limits);
  log::info("{}, {}; a cache of {} tokens in {}; a context of {}", backend->description(),
            counted(spec.compute.thread_count(), "thread"), model.pages() * kPageTokens,
            format_bytes(model.pages() * model.page_bytes()), spec.limits.context);
  server->start(engine, adapters);
  run_until_stopped(*server, engine);
  model.dismiss_followers();
}

}  // namespace graft::workflows
