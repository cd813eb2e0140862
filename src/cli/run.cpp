#include "cli/run.h"

#include <malloc.h>

#include "base/checksum.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "cli/interrupt.h"
#include "cli/option_file.h"
#include "jobs/status_report.h"
#include "model/adapter.h"
#include "model/loading.h"
#include "model/placing.h"
#include "model/sharding.h"
#include "ops/cuda/device.h"
#include "text/text_files.h"

namespace graft::cli {
namespace {

constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kAdapterConfigName = "adapter_config.json";

int64_t largest_of(int64_t value, const parallel::Group& group) {
  const Tensor values = at::tensor(value);
  group.largest(values);
  return values.item<int64_t>();
}

int64_t peak_memory_of(at::Device device) {
  return device.is_cpu() ? peak_memory() : ops::cuda::memory_of(device).peak;
}

// Whoever finds the disk full wants to know what is left.
template <class Write>
void write_beside_checkpoints(std::string_view resume_option, const Write& write) {
  try {
    write();
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    throw Error("{}. Any checkpoints are intact, and {} continues from the newest", error.what(), resume_option);
  }
}

}  // namespace

hub::ModelFolder find_base_model(const std::string& name) {
  if (std::error_code unreadable; fs::path(name).is_absolute() && !fs::exists(name, unreadable) && !unreadable)
    throw InputError("{}: no such folder. If the model has moved, give its new place as --model", name);
  return hub::resolve_model(name, hub::ModelFiles::kWithoutWeights);
}

Run::Run(RunOptions& given, const parallel::Launch& launch, parallel::Groups groups, const fs::path& load)
    : common(given), launch(launch), groups(groups), checkpoints_(given.output, given.keep) {
  common.check();
  common.compute.usual_threads = launch.threads();
  common.compute.local_rank = launch.local_rank;
  if (!common.max_memory.empty()) budget_bytes_ = parse_size(common.max_memory, "--max-memory");
  if (!common.output.empty()) {
    if (!common.dry_run) check_not_in_use(common.output);  // Now, and not after the data has been read.
    check_no_foreign_run(common.output);
    checkpoints_seen_ = checkpoints_.steps();
    if (common.resume) checkpoint = checkpoints_.newest();
    continues_output_ = checkpoint.has_value();
    if (!common.state_only || common.resume)
      check_output(common.output, common.resume, !checkpoints_seen_.empty(), checkpoint.has_value());
  }
  if (!checkpoint && !load.empty()) {
    checkpoint = train::Checkpoints(load, 1).newest();
    if (!checkpoint) {
      throw InputError(
          "--load {}: has no whole checkpoint-N folder. Name a run; or to start from a model's weights, use --model",
          load.string());
    }
  }
  trainer_settings.overlap = common.overlap_kinds();
  trainer_settings.shards_optimizer = common.use_distributed_optimizer;
}

void Run::take_decoder(model::Decoder loaded, const fs::path& folder, bool trains_whole) {
  decoder = std::move(loaded);
  if (trains_whole) decoder.config.mixture.balances = decoder.config.mixture.balancing_weight > 0;
  model::check_layout(decoder.config, groups.tensor.size(), groups.all.size());
  common.resolve_dropout(decoder.config.dropout);
  companions.model_folder = folder;
  companions.base_vocabulary = decoder.config.vocabulary;
}

void Run::read_companions(const fs::path& text_folder, const std::vector<int32_t>& stop_tokens) {
  const TemporaryFolder staged;
  text::copy_text_files(text_folder, staged.path());
  write_generation_config(companions.model_folder, stop_tokens, staged.path());
  if (!adapter) model::save_config(decoder, companions.model_folder, staged.path());
  companions.of_model = read_files(staged.path());
}

void Run::plan_memory(train::Workload workload, std::optional<int64_t> micro_batch_tokens) {
  malloc_trim(0);  // The tokenizer and the readers' buffers are gone by now.
  workload.full = !adapter;
  workload.quantized = quantized;
  workload.keeps_best = loop_settings.patience > 0;
  workload.reference_kernels = common.compute.kernels == "reference";
  workload.half_precision = common.compute.is_half();
  // NF4 is chosen to save memory, and `tune` merges the stored weights at each epoch's end.
  if (adapter && !quantized && !common.state_only) workload.prepared_bytes = backend->prepared_bytes();
  workload.on_gpu = backend->device().is_cuda();
  workload.threads = static_cast<int>(largest_of(common.compute.thread_count(), groups.all));
  workload.tensor_ranks = groups.tensor.size();
  workload.optimizer_ranks = trainer_settings.shards_optimizer ? groups.data.size() : 1;
  workload.batches_at_once = trainer_settings.overlap.batches ? 2 : 1;
  workload.step_tokens /= groups.data.size() * workload.batches_at_once;
  workload.process_bytes += largest_of(resident_memory(), groups.all);
  if (budget_bytes_ == 0)
    budget_bytes_ =
        workload.on_gpu ? ops::cuda::memory_of(backend->device()).free : usable_memory() / launch.local_size;
  budget_bytes_ = -largest_of(-budget_bytes_, groups.all);

  // A resumed run keeps its plan, and so its rounding, unless the layout has changed.
  Json layout = {groups.all.size(), groups.tensor.size(), workload.optimizer_ranks, workload.batches_at_once};
  if (workload.on_gpu) layout.push_back("gpu");
  train::FixedChoices fixed{micro_batch_tokens, common.recompute_blocks};
  if (const Json earlier = checkpoint ? checkpoint->state.at("run").at("plan") : Json::object();
      earlier.value("layout", Json()) == layout) {
    fixed = {fixed.micro_batch_tokens.value_or(earlier.at("micro_batch_tokens").get<int64_t>()),
             fixed.recomputed_blocks.value_or(earlier.at("recomputed_blocks").get<int64_t>())};
  }
  plan_ = train::plan_memory(decoder, workload, budget_bytes_, fixed);
  trainer_settings.micro_batch_tokens = plan_.micro_batch_tokens;
  trainer_settings.recomputed_blocks = plan_.recomputed_blocks;
  run_state["plan"] = {{"micro_batch_tokens", plan_.micro_batch_tokens},
                       {"recomputed_blocks", plan_.recomputed_blocks},
                       {"layout", layout}};
}

Outcome Run::plan() const {
  Outcome outcome = describe();
  outcome.json.update({{"steps", loop_settings.steps},
                       {"trained_parameters", plan_.trained_parameters},
                       {"micro_batch_tokens", plan_.micro_batch_tokens},
                       {"recomputed_blocks", plan_.recomputed_blocks},
                       {"prepares_weights", plan_.prepares_weights},
                       {"planned_memory_bytes", plan_.peak_bytes()},
                       {"precision", common.compute.precision}});
  outcome.text +=
      fmt::format("trains:  {} parameters, in micro-batches of up to {} tokens, recomputing {} of {} blocks\n",
                  plan_.trained_parameters, plan_.micro_batch_tokens, plan_.recomputed_blocks, decoder.config.blocks);
  if (groups.all.size() > 1) {
    outcome.text += fmt::format("ranks:   {}: tensor parallel {} (overlap {}), data parallel {}; below, for each\n",
                                groups.all.size(), groups.tensor.size(), common.overlap, groups.data.size());
  }
  outcome.text += fmt::format("memory:  {} at the peak, of {} (frozen {}, trained {}, activations {}, program {})\n",
                              format_bytes(plan_.peak_bytes()), format_bytes(budget_bytes_),
                              format_bytes(plan_.frozen_bytes), format_bytes(plan_.trained_bytes),
                              format_bytes(plan_.activation_bytes), format_bytes(plan_.program_bytes));
  outcome.text += fmt::format("compute: {}, {} threads", backend->description(), common.compute.thread_count());
  return outcome;
}

// It also keeps the first rank from writing until all have looked at the folder.
void Run::check_ranks_agree() const {
  const auto differs = [&](int64_t value) { return largest_of(value, groups.all) != -largest_of(-value, groups.all); };
  if (differs(checkpoint ? checkpoint->step : 0))
    throw InputError("--output {}: the ranks see different checkpoints there; they must share that folder",
                     common.output);
  if (differs(static_cast<int64_t>(checksum(run_state.dump()) >> 1)))
    throw InputError("the ranks have different options, models or data; start them all alike");
}

void Run::open_folder() {
  const int64_t done = checkpoint ? checkpoint->step : 0;
  folder_.emplace(common.output, continues_output_ ? checkpoint->files : Json::object());
  if (checkpoints_.steps() != checkpoints_seen_) {
    throw InputError("--output {}: another run saved a checkpoint there while this one started; start again",
                     common.output);
  }
  if (common.state_only && !common.resume) {
    for (const int64_t step : checkpoints_seen_) fs::remove_all(checkpoints_.folder_of(step));
  }
  checkpoints_.set_aside_after(done);  // Before any write: an unfinished one may be what fills the disk.
  if (common.resume && !checkpoint && !checkpoints_seen_.empty())
    log::warn("no checkpoint in {} is whole, so the run starts again from step 1", common.output);
  check_disk_space();
  write_beside_checkpoints(resume_option(), [&] {
    folder_->start_metrics_after(done, /*validates_again=*/!checkpoint || train::awaits_validation(*checkpoint));
    if (common.state_only) return write_file(fs::path(common.output) / "run.yaml", companions.run_yaml);
    // run.yaml names this copy, so a run that is cut off must have it too.
    if (const auto copy = companions.of_model.find(kTemplateFile);
        copy != companions.of_model.end() && common.recorded_instead.contains("chat-template"))
      folder_->write_unless_edited(copy->first, copy->second);
    folder_->replace("run.yaml", companions.run_yaml);
  });
}

// A disk that is too small should say so now, not at the first checkpoint.
void Run::check_disk_space() const {
  if (common.state_only) return;
  std::error_code unknown;
  const fs::space_info space = fs::space(common.output, unknown);
  if (unknown || space.capacity == 0) return;  // Some network file systems give no figures.
  const auto available = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));

  const int64_t result_bytes = plan_.trained_parameters * 4;
  // A checkpoint has the weights, AdamW's two moments, and with --patience the best weights.
  const int64_t checkpoint_bytes = (loop_settings.patience > 0 ? 4 : 3) * result_bytes;
  if (!checkpoint && available < result_bytes + checkpoint_bytes) {
    throw InputError("--output {}: has {} free, but the result and one checkpoint need {}; choose a larger disk",
                     common.output, format_bytes(available), format_bytes(result_bytes + checkpoint_bytes));
  }
  // A new checkpoint is written before the oldest is removed. A resumed run already has its older ones.
  const int64_t needed = result_bytes + checkpoint_bytes * (checkpoint ? 1 : common.keep + 1);
  if (available < needed) {
    log::warn("{} has {} free, but the result and the checkpoints may need {}", common.output, format_bytes(available),
              format_bytes(needed));
  }
}

// `into` is a new checkpoint's folder or the run's own. On all ranks but the first it is empty.
void Run::write_result(const train::Trainer& trainer, const fs::path& into) {
  const bool is_run_folder = folder_ && into == common.output;
  if (folder_) {
    folder_->sync_metrics();
    for (const auto& [name, bytes] : companions.all(decoder.config.vocabulary)) {
      if (is_run_folder) {
        folder_->write_unless_edited(name, bytes);
      } else {
        fs::create_directories((into / name).parent_path());
        write_file(into / name, bytes);
      }
    }
  }
  if (!adapter)
    return train::write_together(into, kModelFile, trainer.parameters().by_name(trainer.parameters().weights()));

  formats::PeftAdapter whole = *adapter;
  whole.tensors = model::adapter_tensors(decoder, groups.tensor);
  if (!folder_) return;
  // The adapter's config must match its weights, so an edited one can't stay. The last checkpoint has the right one.
  if (const std::vector<int64_t> steps = checkpoints_.steps(); is_run_folder && !steps.empty())
    folder_->replace(kAdapterConfigName, read_file(checkpoints_.folder_of(steps.front()) / kAdapterConfigName));
  formats::write_peft_adapter(into, whole);
}

// A result that is of no use is an error, and one that may be of some use opens the summary with what is wrong.
void Run::add_verdict(const train::Verdict& verdict, Outcome& outcome) const {
  using Kind = train::Verdict::Kind;
  const std::string rise = fmt::format("rose from {:.4f} to {:.4f}", verdict.start_loss, verdict.end_loss);
  outcome.json["worse_than_start"] = verdict.kind != Kind::kNoWorse;
  switch (verdict.kind) {
    case Kind::kNoWorse:
      return;
    case Kind::kWorseOnValidation:
      outcome.text = fmt::format(
          "The run ended worse than it began: the validation loss {}. Try --patience, fewer --epochs or more data.\n{}",
          rise, outcome.text);
      return;
    case Kind::kWorseOnTraining:
      outcome.text = fmt::format(
          "The run ended worse than it began: the loss on its first rows {}. Try a lower learning rate.\n{}", rise,
          outcome.text);
      return;
    case Kind::kDiverged:
      throw Error(
          "the run ended far worse than it began: the loss on its first rows {}. Its weights were saved, but are of no "
          "use; start again with a lower --lr",
          rise);
    case Kind::kStartIsBest:
      throw Error(
          "nothing was learned: the validation loss was {:.4f} at the start, and the same or worse after it, so {} "
          "holds the starting weights. Try a lower --lr, a smaller --eval-every or a larger --patience",
          verdict.start_loss, common.output);
  }
}

Outcome Run::train() {
  Outcome outcome = plan();
  if (groups.all.rank() == 0) open_folder();
  log::info("{}", outcome.text);
  model::shard(decoder, groups.tensor, quantized ? backend.get() : nullptr);
  model::place(decoder, *backend, /*weights_train=*/!adapter);
  decoder.refresh(*backend, groups.tensor);
  if (plan_.prepares_weights) model::prepare_frozen_weights(decoder, *backend);
  std::vector<model::Parameter> parameters = adapter ? model::adapter_parameters(decoder) : decoder.base_parameters();
  for (model::Parameter& parameter : parameters) parameter.decays |= common.decays_all;
  train::Trainer trainer(decoder, std::move(parameters), *backend, groups, trainer_settings);
  model::read_into_memory(decoder);
  if (!checkpoint) before_steps();
  malloc_trim(0);  // The parameters have moved to the optimiser's buffer.
  const Tensor counts = at::zeros({groups.tensor.size()}, at::kLong);
  counts[groups.tensor.rank()] = trainer.parameters().size();
  groups.tensor.sum(counts);
  const std::vector<int64_t> on_ranks(counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + counts.numel());
  for (size_t rank = 0; rank < on_ranks.size() && (!adapter || on_ranks.size() > 1); ++rank)
    log::info("number of parameters on tensor-parallel rank {}: {}", rank, on_ranks[rank]);

  const InterruptGuard interrupt(InterruptGuard::ClosedPipe::kStops);
  jobs::StatusReport status(loop_settings.steps, folder_.has_value());
  train::LoopHooks hooks{.record =
                             [&](Json line) {
                               if (backend->device().is_cuda() && line.contains("loss"))
                                 line["peak_memory_bytes"] = peak_memory_of(backend->device());
                               if (folder_) write_beside_checkpoints(resume_option(), [&] { folder_->record(line); });
                               status.record(line);
                             },
                         .write_result = [&](const fs::path& into) { write_result(trainer, into); },
                         .weights_file = adapter ? formats::kAdapterWeightsFile : kModelFile,
                         .signal = [&] { return interrupt.signal(); },
                         .run_state = run_state};
  set_hooks(hooks);
  loop_settings.ends_with_checkpoint = !common.state_only;
  train::Loop loop(trainer, checkpoints_, loop_settings, hooks);
  if (checkpoint) {
    loop.restore(*checkpoint);
    log::info("resuming from {}", checkpoint->folder.string());
  }
  const train::Loop::State& state = loop.state();
  if (const int signal = loop.run(); signal != 0) {
    if (state.step == 0) {
      log::info("stopped before step 1; {} starts the run again", resume_option());
    } else {
      log::info("stopped after step {} and saved a checkpoint; {} continues", state.step, resume_option());
    }
    return {128 + signal};
  }
  if (!common.state_only)
    write_beside_checkpoints(resume_option(), [&] { write_result(trainer, folder_ ? common.output : ""); });

  outcome.json.update(
      {{"output", common.output}, {"steps", state.step}, {"loss", state.loss}, {"parameters_on_ranks", on_ranks}});
  outcome.text = fmt::format("Saved {} after {} steps: loss {:.4f}", common.output, state.step, state.loss);
  if (continues_output_ && state.step == checkpoint->step) {
    outcome.text = fmt::format("Nothing was left to train: {} had already taken its {} steps. Loss {:.4f}",
                               common.output, state.step, state.loss);
  }
  if (state.eval_loss) {
    outcome.json["eval_loss"] = *state.eval_loss;
    outcome.text += fmt::format(", validation loss {:.4f}", *state.eval_loss);
  }
  if (state.start_eval_loss) {
    outcome.json["start_eval_loss"] = *state.start_eval_loss;
    outcome.text += fmt::format(" ({:.4f} at the start)", *state.start_eval_loss);
  }
  after_steps(trainer, hooks, outcome);
  if (outcome.status != 0) {
    log::info("stopped after the last step, with the result saved; {} finishes the run", resume_option());
    return {outcome.status};
  }
  const train::Verdict verdict = train::judge(trainer, state, loop_settings, hooks);
  if (state.updates < state.step) outcome.text += fmt::format(", {} steps skipped", state.step - state.updates);
  // This also waits for the first rank to finish writing, which another rank's error would cut short.
  const int64_t peak = largest_of(peak_memory_of(backend->device()), groups.all);
  outcome.json["peak_memory_bytes"] = peak;
  outcome.text += ", peak memory " + format_bytes(peak);
  add_verdict(verdict, outcome);
  status.finish();
  return outcome;
}

Outcome Run::go() {
  if (!common.output.empty() && !continues_output_ && !common.state_only)
    check_files_are_free(common.output, companions.all(decoder.config.vocabulary), common.resume);
  check_ranks_agree();
  return common.dry_run ? plan() : train();
}

}  // namespace graft::cli
