#include "workflows/serve/spec.h"

#include "base/process.h"
#include "base/settings.h"
#include "base/spelling.h"
#include "hub/hub.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"

namespace graft::workflows {
namespace {

std::pair<std::string, std::string> name_and_path(const std::string& module) {
  if (module.starts_with('{')) {
    const Settings settings(parse_json(module, spell("lora-modules")), spell("lora-modules"));
    return {settings.get<std::string>("name"), settings.get<std::string>("path")};
  }
  const size_t sign = module.find('=');
  if (sign == std::string::npos || sign == 0 || sign + 1 == module.size())
    throw InputError("{}: must be NAME=PATH", spell("lora-modules", module));
  return {module.substr(0, sign), module.substr(sign + 1)};
}

}  // namespace

Options ServeSpec::options() {
  Options options;
  const auto count = [&](const char* name, Option::Target target, const std::string& help, double least = 1) {
    options.push_back({.name = name, .target = target, .help = help, .placeholder = "N", .least = least});
  };
  const auto add = [&](const char* name, Option::Target target, const char* help, const char* placeholder = "") {
    options.push_back({.name = name, .target = target, .help = help, .placeholder = placeholder});
  };
  options.push_back({.name = "model",
                     .target = &model,
                     .help = "A folder, FILE.gguf, hf://owner/name[@revision] or owner/name; or a run, with its base",
                     .placeholder = "MODEL",
                     .required = true});
  options.push_back({.name = "quantization",
                     .target = &quantization,
                     .help = "The base model's quantisation (default: none, or as MODEL was trained if it is a run)",
                     .choices = {"none", "nf4"}});
  options.push_back(allow_different_base_option(allow_different_base));
  text.declare_template(options);
  add("served-model-name", &served_model_names, "What requests call MODEL (default: MODEL)", "NAME");
  options.push_back({.name = "generation-config",
                     .target = &generation_config,
                     .help = "Sampling defaults: auto takes generation_config.json's, and vllm takes OpenAI's",
                     .choices = {"auto", "vllm"}});
  add("host", &host, "The address to listen on", "HOST");
  options.push_back({.name = "port",
                     .target = &port,
                     .help = "The port to listen on; 0 takes any that is free",
                     .placeholder = "N",
                     .below = 65536});
  add("api-key", &api_keys, "Requests must bear one of these (default: $VLLM_API_KEY)", "KEY");

  add("lora-modules", &lora_modules, "Adapters to serve", "NAME=PATH");
  add("adapter-dir", &adapter_dir, "Lets clients load and unload the adapters inside this folder", "DIR");
  add("enable-lora", &enable_lora, "Accepted: adapters are always on");
  add("enable-lora-bias", &enable_lora_bias, "Take adapters that have biases");
  count("max-loras", &limits.batch_adapters, "Adapters in one batch");
  count("max-cpu-loras", &max_cpu_loras, fmt::format("Adapters held in memory (default: {})", spell("max-loras")));
  count("max-lora-rank", &max_lora_rank, "Refuse adapters of a higher rank (default: none is refused)");

  count("max-model-len", &max_model_len, "A prompt with its reply, in tokens (default: the model's limit)", 2);
  count("max-num-seqs", &limits.running, "Sequences in one batch");
  count("max-num-batched-tokens", &limits.batch_tokens, "Tokens in one batch; a longer prompt takes several");
  count("max-queue", &limits.waiting, "Sequences that may wait; any more get status 429", 0);
  add("max-body-size", &max_body_size, "The largest size of a request's body", "SIZE");
  add("kv-cache-memory-bytes", &kv_cache_memory, "The size of each rank's KV cache (default: by free memory)", "SIZE");
  add("enable-prefix-caching", &enable_prefix_caching, "Accepted: it is the default");
  add("no-enable-prefix-caching", &no_prefix_caching, "Compute every prompt whole");
  count("shutdown-timeout", &shutdown_timeout, "The seconds from SIGTERM to the server's end", 0);
  count("tensor-parallel-size", &tensor_parallel_size, "Processes that each hold a shard of the model");
  add("fully-sharded-loras", &fully_sharded_loras, "Shard both of an adapter's factors between them, as S-LoRA does");
  compute.declare(options);
  return options;
}

void ServeSpec::check() {
  // The default number of adapters in a batch is lowered to fit a smaller pool.
  if (max_cpu_loras && limits.batch_adapters == infer::Limits().batch_adapters)
    limits.batch_adapters = std::min(limits.batch_adapters, *max_cpu_loras);
  limits.loaded_adapters = max_cpu_loras.value_or(limits.batch_adapters);
  if (limits.loaded_adapters < limits.batch_adapters) {
    throw InputError("{} must be at least {}, which is {}", spell("max-cpu-loras", limits.loaded_adapters),
                     spell("max-loras"), limits.batch_adapters);
  }
  limits.reuses_prefixes = !no_prefix_caching;
  if (!kv_cache_memory.empty()) parse_size(kv_cache_memory, spell("kv-cache-memory-bytes"));
  if (!adapter_dir.empty() && !fs::is_directory(adapter_dir))
    throw InputError("{}: is not a folder", spell("adapter-dir", adapter_dir));
  if (std::ranges::any_of(api_keys, &std::string::empty))
    throw InputError("{} is empty; is its variable set?", spell("api-key"));
  for (const std::string& module : lora_modules) name_and_path(module);
}

std::vector<std::pair<std::string, fs::path>> ServeSpec::adapters() const {
  std::vector<std::pair<std::string, fs::path>> all;
  for (const std::string& module : lora_modules) {
    const auto [name, path] = name_and_path(module);
    all.emplace_back(name, find_model(path).path);
  }
  return all;
}

server::Settings ServeSpec::server_settings() const {
  server::Settings settings{.host = host,
                            .port = static_cast<int>(port),
                            .api_keys = api_keys,
                            .model_names = served_model_names.empty() ? std::vector{model} : served_model_names,
                            .model_root = model,
                            .adapter_dir = adapter_dir,
                            .max_body_bytes = parse_size(max_body_size, spell("max-body-size"))};
  settings.drain = drain_time();
  if (const std::string key = environment()["VLLM_API_KEY"]; api_keys.empty() && !key.empty())
    settings.api_keys = {key};
  const std::string updating = environment()["VLLM_ALLOW_RUNTIME_LORA_UPDATING"];
  if (adapter_dir.empty() && (updating == "1" || updating == "true" || updating == "True" || updating == "TRUE"))
    settings.adapter_dir = fs::current_path();
  return settings;
}

std::chrono::milliseconds ServeSpec::drain_time() const {
  // In the last second, open requests get an error, and the system frees the model's memory.
  constexpr std::chrono::milliseconds kTimeToExit{1000};
  constexpr std::chrono::years kLongest{1};  // So that no deadline overflows.
  const auto timeout = std::min<std::chrono::seconds>(std::chrono::seconds(shutdown_timeout), kLongest);
  return std::max<std::chrono::milliseconds>(timeout - kTimeToExit, {});
}

}  // namespace graft::workflows
