// The options that choose what a run optimises. They have TRL's meanings.
#pragma once

#include "data/load.h"
#include "options/option.h"
#include "train/objectives/settings.h"

namespace graft::workflows {

// Every option starts unset, so that one which the objective doesn't use can be refused.
struct ObjectiveSpec {
  std::string name;  // It is empty for supervised training, as in the checkpoints of runs that had no other.
  std::optional<double> beta;
  std::vector<std::string> loss_types, loss_weights;
  std::optional<double> label_smoothing, simpo_gamma, cpo_alpha, desirable_weight, undesirable_weight;

  std::string teacher;
  std::optional<double> kd_ratio;

  std::optional<int64_t> max_completion_length, top_k;
  std::optional<double> temperature, top_p;

  std::vector<std::string> rewards, reward_weights;
  std::optional<double> reward_timeout, epsilon, epsilon_high;
  std::optional<int64_t> num_generations, num_iterations;
  std::string scale_rewards, importance_sampling_level;
  std::optional<bool> mask_truncated_completions;

  void declare_name(Options& options);
  void declare(Options& options);
  // Choosing an objective cancels a file's options that belong only to others.
  static std::vector<Precedence> precedences();

  bool is_supervised() const { return name.empty() || name == "sft"; }
  data::RowKind row_kind() const;
  // The peak learning rate at which the objective learns with a LoRA adapter of the default size, or in full.
  double usual_lr(bool full) const;
  // The metric that best shows progress, besides the loss. It may be empty.
  std::string headline() const;

  // Throws an InputError for options that contradict each other. It reads no file.
  void check() const;
  // Fills in the defaults of the options that the objective uses. `has_answers` says whether any row has its own.
  train::ObjectiveSettings resolve(bool has_answers, int64_t max_length);
};

// Reads an option's list of weights, which must have one for each of the `count` values of the option `of`. Without
// any, they are all 1.
std::vector<double> parse_weights(const std::vector<std::string>& words, std::string_view option, size_t count,
                                  std::string_view of);

}  // namespace graft::workflows
