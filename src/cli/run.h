#pragma once

#include "cli/resuming.h"
#include "cli/run_folder.h"
#include "cli/run_options.h"
#include "formats/peft.h"
#include "hub/hub.h"
#include "parallel/world.h"
#include "train/loop.h"
#include "train/memory_plan.h"
#include "train/verdict.h"

namespace graft::cli {

// What a command prints at the end.
struct Outcome {
  int status = 0;
  Json json;
  std::string text;  // Empty if this process has nothing to print.

  int print(bool as_json) const {
    if (!text.empty()) fmt::print("{}\n", as_json ? json.dump() : text);
    return status;
  }
};

// One rank's view of a training run. A subclass's constructor reads and checks the input, resolves the options and
// plans the memory. It reads almost none of the weights and writes nothing, so every refusal is quick and --dry-run is
// the real thing.
class Run {
 public:
  virtual ~Run() = default;

  // Trains; or with --dry-run, describes the plan.
  Outcome go();

 protected:
  // `load` is a folder to continue from if --output has nothing to; it may be empty.
  Run(RunOptions& given, const parallel::Launch& launch, parallel::Groups groups, const fs::path& load = {});

  void take_decoder(model::Decoder loaded, const fs::path& folder, bool trains_whole);
  // Reads the files that every save will write. The decoder must have its final vocabulary.
  void read_companions(const fs::path& text_folder, const std::vector<int32_t>& stop_tokens);
  // Fills in the rest of the workload, and takes the plan that suits every rank.
  void plan_memory(train::Workload workload, std::optional<int64_t> micro_batch_tokens);

  virtual Outcome describe() const = 0;  // The model, the data and the steps.
  // Those for the data; and `record`, if the run adds to a line or reports it too.
  virtual void set_hooks(train::LoopHooks& hooks) = 0;
  virtual std::string_view resume_option() const { return "--resume"; }
  virtual void before_steps() {}  // Of a run that isn't resumed.
  // If a signal interrupts it, it sets the outcome's status.
  virtual void after_steps(const train::Trainer& /*trainer*/, const train::LoopHooks& /*hooks*/, Outcome& /*outcome*/) {
  }

  RunOptions& common;
  parallel::Launch launch;
  parallel::Groups groups;
  std::optional<train::Checkpoint> checkpoint;  // To resume from.
  std::unique_ptr<ops::Backend> backend;
  model::Decoder decoder;                       // Whole and unquantised until the run goes.
  std::optional<formats::PeftAdapter> adapter;  // Without its tensors. Empty if the whole model trains.
  bool quantized = false;
  train::TrainerSettings trainer_settings;
  train::LoopSettings loop_settings;
  Companions companions;
  Json run_state;  // See resuming.h.

 private:
  Outcome plan() const;
  void check_ranks_agree() const;
  void open_folder();
  void check_disk_space() const;
  void write_result(const train::Trainer& trainer, const fs::path& into);
  void add_verdict(const train::Verdict& verdict, Outcome& outcome) const;
  Outcome train();

  train::Checkpoints checkpoints_;
  std::vector<int64_t> checkpoints_seen_;
  bool continues_output_ = false;  // The checkpoint is from --output, and not from another run's folder.
  int64_t budget_bytes_ = 0;
  train::MemoryPlan plan_;
  std::optional<RunFolder> folder_;  // The first rank's alone.
};

// hub::resolve_model without the weights. If a local folder is missing, the error says what to do about a run.yaml.
hub::ModelFolder find_base_model(const std::string& name);

// Starts the local ranks and waits for them, or is one rank and goes.
template <class KindOfRun, class ItsOptions>
Outcome run_on_ranks(const Usage& usage, ItsOptions& options, Arguments arguments) {
  std::vector<std::string> command = {usage.command};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const auto count_gpus = [&] { return options.compute.may_use_gpu() ? Compute::gpu_count() : 0; };
  if (const auto status = parallel::start_local_ranks(options.nproc, command, count_gpus)) return {*status};
  const parallel::Launch launch = parallel::detect_launch();
  const parallel::World world(launch, options.tensor_parallel_size);
  Outcome outcome = KindOfRun(options, launch, world.groups()).go();
  if (launch.rank > 0) outcome.text.clear();
  return outcome;
}

}  // namespace graft::cli
