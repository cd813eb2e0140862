#pragma once

#include "cli/run.h"
#include "cli/train_options.h"
#include "hub/hub.h"
#include "train/sampler.h"

namespace graft::cli {

class FineTuning final : public Run {
 public:
  FineTuning(TrainOptions& given, const parallel::Launch& launch, parallel::Groups groups);

 private:
  Outcome describe() const override;
  void set_hooks(train::LoopHooks& hooks) override;

  void load_base();
  fs::path put_on_adapter();
  void add_tokens();
  void check_export();
  void load_data();
  void warn_of_untrained_tokens() const;
  train::EpochSampler sampler() const;
  train::Workload workload() const;
  std::string model_card() const;

  TrainOptions& options_;
  hub::ModelFolder base_;
  std::string start_checksum_;  // Of --init-adapter.
  ModelText text_;
  data::Dataset training_, validation_;
};

}  // namespace graft::cli
