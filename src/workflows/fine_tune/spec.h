#pragma once

#include "kernels/types.h"
#include "workflows/fine_tune/adapter_spec.h"
#include "workflows/fine_tune/objective_spec.h"
#include "workflows/fine_tune/training_data.h"
#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/model_text.h"
#include "workflows/run/spec.h"

namespace graft::workflows {

// The settings of a torchtune recipe that no option can express. As in torchtune, a run with a recipe never trains the
// embedding rows of unlearned tokens, and doesn't validate before step 1.
struct RecipeSpec {
  TrainingData data;                                  // Takes the place of the options for the data and its order.
  kernels::AdamWStep adam;                            // Only its betas and its epsilon count.
  double cosine_cycles = 0.5;                         // With 0, the rate is constant after the warm-up.
  std::optional<train::ObjectiveSettings> objective;  // Takes the place of what the objective's options resolve to.
  std::string reference_model;                        // Full tuning's reference, if it isn't the starting model.
};

// A fine-tuning run, as the user asks for it.
struct FineTuneSpec {
  RunSpec run;
  std::string model, method, export_target;
  DataSpec data;
  TextSpec text;
  std::optional<int64_t> embedding_multiple;
  AdapterSpec adapter;
  bool allow_different_base = false;
  ObjectiveSpec objective;

  int64_t batch_size = 8;
  std::optional<int64_t> epochs, max_steps;
  int64_t seed = 0;
  bool no_shuffle = false;

  std::optional<double> lr;
  std::string schedule = "cosine";
  std::optional<int64_t> warmup_steps, decay_steps;
  double weight_decay = 0;

  std::vector<std::string> eval_data;
  std::optional<double> eval_split;
  std::optional<int64_t> eval_every, patience, micro_batch_tokens;

  std::optional<RecipeSpec> recipe;

  Options recorded_options();  // Returns the options that run.yaml records.
  Options options();           // Returns all of the options.
  static std::vector<Precedence> precedences();

  bool full() const { return method == "full"; }
  bool quantized() const { return method == "qlora" || method == "qdora"; }

  // Throws an InputError for options that contradict each other. It reads no file.
  void check() const;
};

}  // namespace graft::workflows
