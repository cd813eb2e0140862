// The options of `graft serve`, under vLLM's names where it has them.
#pragma once

#include "cli/model_text.h"
#include "server/server.h"

namespace graft::cli {

struct ServeOptions {
  std::string model;
  std::string quantization;
  bool allow_different_base = false;
  TextOptions text;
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

  void declare(Options& options);
  // Refuses what doesn't go together, and fills in `limits` but for its context.
  void check();
  // Names and folders, downloaded if need be.
  std::vector<std::pair<std::string, fs::path>> adapters() const;
  server::Settings server_settings() const;
};

}  // namespace graft::cli
