// A training run, checked and ready to start.
//
// Fine-tuning and pretraining each turn a spec into a Plan. Planning reads and checks all the input, resolves the
// options and plans the memory, but it reads almost none of the weights and writes nothing. So every refusal is quick,
// and a dry run makes the same checks as a real one.
#pragma once

#include "formats/peft.h"
#include "train/loop.h"
#include "train/memory/plan.h"
#include "train/objectives/settings.h"
#include "workflows/report.h"
#include "workflows/run/saved_files.h"
#include "workflows/run/spec.h"

namespace graft::workflows {

// Where a run starts.
struct Start {
  std::optional<train::Checkpoint> checkpoint;  // Empty for a run that starts from step 1.
  bool continues_output = false;                // The checkpoint is from the run's own folder, not another run's.
  std::vector<int64_t> checkpoints_seen;        // The steps of the checkpoints that were in that folder.

  int64_t steps_done() const { return checkpoint ? checkpoint->step : 0; }
};

struct ModelToTrain {
  model::Decoder decoder;                    // It is unsharded and unquantised until the plan is executed.
  model::Adapter adapter;                    // It is empty if the whole model trains.
  std::optional<formats::PeftAdapter> peft;  // How the adapter is saved, without tensors. Empty for a whole model.
  bool quantized = false;                    // The blocks' weights are to be quantised to NF4.
  // Draws this rank's shard of a new model's weights. Empty if they come from files. A resumed run doesn't call it.
  std::function<void(model::Decoder& decoder, const parallel::Group& tensor_group)> initialize;

  int64_t vocabulary() const { return decoder.vocabulary_size(adapter); }
};

// The reference policy or the teacher.
struct ModelToConsult {
  // If it is empty, the model is the trained one's base, with the adapter as it is before the first step.
  std::optional<model::Decoder> decoder;
  model::Adapter adapter;
  bool quantized = false;
  bool adapter_is_new = false;  // The trained adapter's low-rank updates start at zero, so they needn't be computed.
};

// The rows of a run. Steps count from 1. Rows are a function of the step alone, so the step is all the data state that
// a checkpoint needs. Each function owns the data that it reads.
struct RowSource {
  std::function<train::StepRows(int64_t step)> training;
  std::function<std::string(int64_t step)> name_rows;       // Says where a step's rows are from, for a warning.
  std::function<train::Examples(int64_t step)> validation;  // May be empty.
  std::optional<train::Examples> test;                      // Evaluated once, after the last step.
  std::function<void(Json& line)> annotate_step;            // Adds to a step's metrics. May be empty.

  // If the model writes its own answers, these take the place of `training` and `validation`. Every rank calls them.
  std::function<train::StepRows(const train::Trainer& trainer, int64_t step)> sample_training;
  std::function<train::Evaluation(const train::Trainer&, int64_t step, const train::SignalCheck&)> sample_validation;
  // Returns some of the completions of the step just taken, for people to read, or null. May be empty.
  std::function<Json()> take_completions;
};

struct Plan {
  RunSpec spec;  // With its defaults resolved.
  Start start;
  std::unique_ptr<ops::Backend> backend;
  ModelToTrain model;
  train::ObjectiveSettings objective;
  std::optional<ModelToConsult> consulted;
  RowSource rows;
  train::TrainerSettings trainer;
  train::LoopSettings loop;
  Json identity;       // What a resumed run must have in common with this one: see resuming.h.
  SavedFiles files;    // They are saved beside the weights.
  Report description;  // Describes the model, the data and the steps. The text is whole lines.

  // plan_memory sets these two.
  train::MemoryPlan memory;
  int64_t memory_budget = 0;

  // The ranks that divide the weights among them, or null if each has them whole.
  const parallel::Group* shards_over(parallel::Groups groups) const {
    return spec.fully_sharded && groups.data.size() > 1 ? &groups.data : nullptr;
  }
};

}  // namespace graft::workflows
