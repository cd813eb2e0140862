#pragma once

#include "cli/course.h"
#include "cli/run.h"
#include "cli/train_options.h"
#include "hub/hub.h"

namespace graft::cli {

class FineTuning : public Run {
 public:
  // A `course` takes the place of the options for the data and its order.
  FineTuning(TrainOptions& given, const parallel::Launch& launch, parallel::Groups groups,
             std::optional<Course> course = {});

 protected:
  void set_hooks(train::LoopHooks& hooks) override;
  int64_t steps_per_epoch() const { return course_.steps_per_epoch; }

 private:
  Outcome describe() const override;

  void load_base();
  fs::path put_on_adapter();
  void add_tokens();
  void check_export();
  Course load_course();
  void train_unlearned_tokens(const Survey& training, bool follows_recipe);
  train::Workload workload(int64_t shared_prefix) const;
  void resolve_length();
  std::string run_yaml();
  std::string model_card() const;

  TrainOptions& options_;
  hub::ModelFolder base_;
  std::string start_checksum_;  // Of --init-adapter.
  ModelText text_;
  Course course_;
  std::string length_note_;  // Why the run has its length, if no option says.
};

}  // namespace graft::cli
