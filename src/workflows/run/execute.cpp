#include "workflows/run/execute.h"

#include <malloc.h>

#include "base/log.h"
#include "base/spelling.h"
#include "base/system.h"
#include "model/adapters/saving.h"
#include "model/weights/expert_stacks.h"
#include "model/weights/placing.h"
#include "ops/cuda/device.h"
#include "train/objectives/objectives.h"
#include "workflows/run/summary.h"

namespace graft::workflows {
namespace {

constexpr const char* kModelFile = "model.safetensors";

using Observers = std::vector<Observer>;

template <class Callback, class... Arguments>
void notify(const Observers& observers, Callback Observer::* callback, const Arguments&... arguments) {
  for (const Observer& observer : observers) {
    if (observer.*callback) (observer.*callback)(arguments...);
  }
}

int64_t peak_memory_of(at::Device device) {
  return device.is_cpu() ? peak_memory() : ops::cuda::memory_of(device).peak;
}

// Shards and quantises the model and moves it to its device. Returns the parameters that train.
std::vector<model::Parameter> load_onto_device(Plan& plan, parallel::Groups groups) {
  ModelToTrain& model = plan.model;
  model::make_ready(model.decoder, model.adapter, *plan.backend, groups.tensor,
                    {.quantized = model.quantized,
                     .all_train = !model.peft,
                     .prepared = plan.memory.prepares_weights,
                     .shards_over = plan.shards_over(groups)});
  std::vector<model::Parameter> parameters =
      model.peft ? model::trained_parameters(model.decoder, model.adapter) : model.decoder.parameters();
  for (model::Parameter& parameter : parameters) parameter.decays |= plan.spec.decays_all;
  return parameters;
}

// Call this before the trainer takes the parameters. It gives them new memory, so the reference keeps the old.
std::shared_ptr<const train::Objective> start_objective(Plan& plan, parallel::Groups groups) {
  train::FrozenModel frozen;
  if (std::optional<ModelToConsult>& consulted = plan.consulted; consulted && consulted->decoder) {
    model::make_ready(*consulted->decoder, consulted->adapter, *plan.backend, groups.tensor,
                      {.quantized = consulted->quantized, .shards_over = plan.shards_over(groups)});
    frozen = {&*consulted->decoder, consulted->adapter};
  } else if (consulted) {
    frozen = {&plan.model.decoder, plan.model.adapter};
    if (consulted->adapter_is_new) frozen.adapter.low_ranks.clear();
  }
  return std::visit([&](const auto& settings) { return train::make_objective(settings, frozen); }, plan.objective);
}

// Returns the number of trained parameters on each rank of the tensor-parallel group.
std::vector<int64_t> gather_parameter_counts(const train::Trainer& trainer) {
  const parallel::Group& group = trainer.groups().tensor;
  const Tensor counts = at::zeros({group.size()}, at::kLong);
  counts[group.rank()] = trainer.parameters().size();
  group.all_reduce(counts);
  return {counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + counts.numel()};
}

// Every rank must call it. On rank 0, `folder` is a new checkpoint's or the run's own; on the others it is empty.
void save_weights(Plan& plan, const train::Trainer& trainer, const Observers& observers, const fs::path& folder) {
  if (!folder.empty()) notify(observers, &Observer::on_save, folder);
  if (!plan.model.peft) {
    std::vector<formats::PlannedTensor> tensors = trainer.parameters().by_name(trainer.parameters().weights());
    for (const auto& [name, tensor] : plan.model.decoder.carried)
      tensors.push_back({name, tensor.sizes().vec(), tensor.scalar_type(), [values = tensor] { return values; }});
    return train::write_together(folder, kModelFile,
                                 model::in_saved_layout(std::move(tensors), plan.model.decoder.config));
  }
  formats::PeftAdapter adapter = *plan.model.peft;
  adapter.tensors = model::adapter_tensors(plan.model.decoder, plan.model.adapter, trainer.groups().tensor);
  if (!folder.empty()) formats::write_peft_adapter(folder, adapter);
}

train::LoopHooks loop_hooks(Plan& plan, const train::Trainer& trainer, const Observers& observers,
                            const StopSignal& stop_signal) {
  const auto record = [&](Json line) {
    if (line.contains("loss")) {
      if (plan.rows.annotate_step) plan.rows.annotate_step(line);
      const at::Device device = plan.backend->device();
      if (device.is_cuda()) line["peak_memory_bytes"] = peak_memory_of(device);
    }
    notify(observers, &Observer::on_metrics, line);
  };
  const RowSource& rows = plan.rows;
  const auto validate = [&](int64_t step) {
    return rows.sample_validation ? rows.sample_validation(trainer, step, stop_signal)
                                  : trainer.evaluate(rows.validation(step), stop_signal);
  };
  return {.rows =
              [&](int64_t step) {
                return rows.sample_training ? rows.sample_training(trainer, step) : rows.training(step);
              },
          .name_rows = rows.name_rows,
          .validate = rows.validation ? std::function(validate) : nullptr,
          .record = record,
          .after_step = [&](const train::Trainer&,
                            int64_t step) { notify(observers, &Observer::after_step, trainer, step); },
          .write_result = [&](const fs::path& folder) { save_weights(plan, trainer, observers, folder); },
          .weights_file = plan.model.peft ? formats::kAdapterWeightsFile : kModelFile,
          .signal = stop_signal,
          .run_state = plan.identity};
}

}  // namespace

void write_or_say_how_to_resume(const std::function<void()>& write) {
  try {
    write();
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    throw Error("{}. Any checkpoints are intact, and {} continues from the newest", error.what(), spell("resume"));
  }
}

Outcome execute(Plan& plan, const Host& host, std::vector<Observer> observers) {
  // An observer may take seconds to close, as when it sends a last report. So the observers move to a variable that is
  // destroyed before `stop_signal`, and a signal in that time doesn't kill the process.
  StopSignal stop_signal;
  const Observers listeners = std::move(observers);
  const RunSpec& spec = plan.spec;
  const parallel::Groups groups = host.groups;
  const std::optional<train::Checkpoint>& checkpoint = plan.start.checkpoint;

  notify(listeners, &Observer::on_start);
  log::info("{}", describe_plan(plan, groups).text);
  std::vector<model::Parameter> parameters = load_onto_device(plan, groups);
  plan.trainer.objective = start_objective(plan, groups);
  train::Trainer trainer(plan.model.decoder, plan.model.adapter, std::move(parameters), *plan.backend, groups,
                         plan.trainer);
  if (plan.model.initialize && !checkpoint) plan.model.initialize(plan.model.decoder, groups.tensor);
  malloc_trim(0);  // The parameters have moved to the optimiser's buffer.
  RunResult result{.parameters_on_ranks = gather_parameter_counts(trainer)};
  if (!plan.model.peft || groups.tensor.size() > 1) {
    for (int64_t rank = 0; rank < groups.tensor.size(); ++rank)
      log::info("number of parameters on tensor-parallel rank {}: {}", rank, result.parameters_on_ranks[rank]);
  }

  stop_signal = host.listen_for_stop();
  notify(listeners, &Observer::before_steps);
  const bool saves_result = !spec.output.empty() && !spec.state_only;
  train::LoopSettings settings = plan.loop;
  settings.ends_with_checkpoint = saves_result;
  const train::LoopHooks hooks = loop_hooks(plan, trainer, listeners, stop_signal);
  const train::Checkpoints checkpoints(spec.output, spec.keep);
  train::Loop loop(trainer, checkpoints, settings, hooks);
  if (checkpoint) {
    loop.restore(*checkpoint);
    log::info("resuming from {}", checkpoint->folder.string());
  }
  if (const int signal = loop.run(); signal != 0) {
    if (loop.state().step == 0) {
      log::info("stopped before step 1; {} starts the run again", spell("resume"));
    } else {
      log::info("stopped after step {} and saved a checkpoint; {} continues", loop.state().step, spell("resume"));
    }
    return {.stop_signal = signal};
  }
  result.state = loop.state();
  if (saves_result) write_or_say_how_to_resume([&] { hooks.write_result(groups.all.rank() == 0 ? spec.output : ""); });

  if (plan.rows.test) {
    const train::Evaluation test = trainer.evaluate(*plan.rows.test, stop_signal);
    if (test.signal != 0) {
      log::info("stopped after the last step, with the result saved; {} finishes the run", spell("resume"));
      return {.stop_signal = test.signal};
    }
    hooks.record({{"step", settings.steps}, {"test_loss", test.loss}});
    result.test_loss = test.loss;
  }
  result.verdict = train::judge(trainer, result.state, settings, hooks);
  // This also waits for rank 0 to finish writing, because an error on another rank would end it too early.
  result.peak_memory_bytes = max_over_ranks(peak_memory_of(plan.backend->device()), groups.all);
  Report report = summarize_run(plan, groups, result);
  notify(listeners, &Observer::on_success);
  return {.report = std::move(report)};
}

}  // namespace graft::workflows
