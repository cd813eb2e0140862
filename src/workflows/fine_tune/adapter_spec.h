// The adapter that a run trains. Its options have PEFT's meanings.
#pragma once

#include "formats/lora_config.h"
#include "options/option.h"

namespace graft::workflows {

// The options that a starting adapter may decide start unset, and are resolved in place so that run.yaml records them.
struct AdapterSpec {
  std::string init_adapter;
  std::optional<int64_t> rank;
  std::optional<double> alpha, dropout;
  std::optional<bool> rslora, lora_bias, ensure_weight_tying;
  std::optional<std::string> train_bias;
  std::vector<std::string> targets, layers, rank_pattern, alpha_pattern, modules_to_save;

  void declare(Options& options);
  // `start` is the starting adapter's configuration, or null if there is none.
  formats::LoraConfig resolve(bool dora, const formats::LoraConfig* start);
  std::vector<int64_t> blocks() const;  // The layers to adapt. Empty means all of them.
};

}  // namespace graft::workflows
