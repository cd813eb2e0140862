// What to serve, and how. The options have vLLM's names where vLLM has them.
#pragma once

#include "server/server.h"
#include "workflows/inputs/compute.h"
#include "workflows/inputs/model_text.h"

namespace graft::workflows {

struct ServeSpec {
  std::string model;
  std::string quantization;
  bool allow_different_base = false;
  TextSpec text;
  std::vector<std::string> served_model_names, api_keys, lora_modules;
  std::string host = "127.0.0.1";
  int64_t port = 8000;
  std::string generation_config = "auto";
  std::string adapter_dir;
  std::string max_body_size = "4MiB";
  int64_t shutdown_timeout = 30;

  bool enable_lora = false;
  bool enable_lora_bias = false;
  bool fully_sharded_loras = false;
  std::optional<int64_t> max_lora_rank, max_cpu_loras, max_model_len;
  bool enable_prefix_caching = false, no_prefix_caching = false;
  std::string kv_cache_memory;
  int64_t tensor_parallel_size = 1;
  infer::Limits limits;
  Compute compute;

  Options options();
  // Throws an InputError for options that contradict each other, and fills in all of `limits` but the context.
  void check();
  // Returns each adapter's name and folder, and downloads those that are remote.
  std::vector<std::pair<std::string, fs::path>> adapters() const;
  server::Settings server_settings() const;
  // The part of the shutdown timeout in which open requests go on. The rest is for sending them errors, and for
  // exiting.
  std::chrono::milliseconds drain_time() const;
};

}  // namespace graft::workflows
