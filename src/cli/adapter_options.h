// `graft train`'s options for the adapter, with PEFT's meanings.
#pragma once

#include "cli/options.h"
#include "formats/lora_config.h"

namespace graft::cli {

// Those that --init-adapter may decide start unset, and are resolved in place, so that run.yaml records them.
struct AdapterOptions {
  std::string init_adapter;
  std::optional<int64_t> rank;
  std::optional<double> alpha, dropout;
  std::optional<bool> rslora, lora_bias, ensure_weight_tying;
  std::optional<std::string> train_bias;
  std::vector<std::string> targets, layers, rank_pattern, alpha_pattern, modules_to_save;

  void declare(Options& options);
  // `start` is --init-adapter's configuration, if there is one.
  formats::LoraConfig resolve(bool dora, const formats::LoraConfig* start);
  std::vector<int64_t> blocks() const;  // Empty for all.
};

}  // namespace graft::cli
