#pragma once

#include "cli/train_options.h"
#include "formats/peft.h"
#include "hub/hub.h"
#include "train/sampler.h"

namespace graft::cli {

// A fine-tuning run with its input read and checked, its options resolved and its memory planned. Making one reads
// almost none of the weights and writes nothing, so every refusal is quick and --dry-run is the real thing.
struct FineTuning {
  explicit FineTuning(TrainOptions given);

  TrainOptions options;
  std::optional<train::Checkpoint> checkpoint;  // To resume from.
  std::vector<int64_t> checkpoints_seen;
  std::unique_ptr<ops::Backend> backend;
  hub::ModelFolder base;
  model::Decoder decoder;  // With its adapter; not yet quantised.
  formats::LoraConfig lora;
  std::string start_checksum;  // Of --init-adapter.
  ModelText text;
  int64_t base_vocabulary = 0;
  data::Dataset training, validation;
  train::LoopSettings loop;
  int64_t budget_bytes = 0;
  train::MemoryPlan plan;
  Json run_state;  // See resuming.h.

  train::EpochSampler sampler() const;
  formats::PeftAdapter adapter();  // As it stands.

 private:
  void load_base();
  fs::path put_on_adapter();
  void add_tokens();
  void load_data();
  void warn_of_untrained_tokens() const;
  void check_export();
  void plan_memory();
};

}  // namespace graft::cli
