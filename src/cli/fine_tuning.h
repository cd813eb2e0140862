#pragma once

#include "cli/train_options.h"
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
  fs::path text_folder;
  std::vector<int32_t> stops;
  data::Dataset training, validation;
  train::LoopSettings loop;
  int64_t budget_bytes = 0;
  train::MemoryPlan plan;
  Json run_state;  // See resuming.h.

  train::EpochSampler sampler() const;

 private:
  std::optional<data::TextFormat> load_model();
  void load_data(const std::optional<data::TextFormat>& format);
  void plan_memory();
};

}  // namespace graft::cli
