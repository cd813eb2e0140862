// `tune run`: a recipe, translated onto `graft train`.
#include "base/log.h"
#include "base/progress.h"
#include "cli/fine_tuning.h"
#include "cli/tune/commands.h"
#include "cli/tune/epoch_folder.h"
#include "cli/tune/invocation.h"
#include "cli/tune/metric_log.h"
#include "cli/tune/output_folder.h"
#include "cli/tune/samples.h"
#include "cli/unused_gpu.h"
#include "formats/model_weights.h"
#include "model/adapter.h"
#include "model/merging.h"
#include "train/learning_rate.h"

namespace graft::cli::tune {
namespace {

void check_weight_files(const Recipe& recipe) {
  const std::vector<std::string> found = formats::find_model_weights(recipe.checkpoint_dir).names;
  const std::set<std::string> read(found.begin(), found.end());
  const std::set<std::string> named(recipe.checkpoint_files.begin(), recipe.checkpoint_files.end());
  // To resume, torchtune's full recipes name the last epoch's files; here the weights are in the state.
  if (named.empty() || named == read || (recipe.resume && recipe.kind.full)) return;
  for (const std::string& name : named) {
    if (!read.contains(name) && fs::exists(recipe.checkpoint_dir / name)) {
      throw InputError(
          "checkpointer.checkpoint_files names {}, but that folder's own weights are {}; name those, or make "
          "checkpointer.checkpoint_dir a folder with no others",
          name, hub::a_few(found));
    }
  }
  log::warn("checkpointer.checkpoint_files aren't the files in {}; reading {}", recipe.checkpoint_dir.string(),
            hub::a_few(found));
}

model::Config read_base(const Recipe& recipe) {
  const std::string folder = recipe.checkpoint_dir;
  if (!fs::exists(recipe.checkpoint_dir / "config.json")) {
    throw InputError("checkpointer.checkpoint_dir: {} has no config.json; `tune download` fetches a model", folder);
  }
  model::Config config = model::read_config(folder);
  if (config.family != (recipe.family == Family::kQwen ? "qwen2" : "llama"))
    throw InputError("checkpointer.checkpoint_dir: {} is a {} model, which `model` doesn't build", folder,
                     config.family);
  if (recipe.lora && config.tied_head && std::ranges::count(recipe.lora->targets, "lm_head") > 0)
    throw InputError("model.apply_lora_to_output: the head of {} is tied to its embedding; leave it out", folder);
  check_weight_files(recipe);
  return config;
}

TrainOptions train_options(const Recipe& recipe, const Course& course, int64_t data_ranks, bool resumes) {
  TrainOptions options;
  options.model = fs::absolute(recipe.checkpoint_dir);
  options.method = "full";
  if (const auto& lora = recipe.lora) {
    options.method = std::string(lora->quantized ? "q" : "") + (lora->dora ? "dora" : "lora");
    options.adapter = {.rank = lora->rank, .alpha = lora->alpha, .dropout = lora->dropout, .targets = lora->targets};
  }
  options.hidden_dropout = options.attention_dropout = 0;
  options.seed = recipe.seed;
  options.no_shuffle = !recipe.shuffle;
  options.batch_size = std::ssize(course.rows_of(1));
  options.epochs = recipe.epochs;
  options.eval_every = recipe.validate_every;

  options.lr = recipe.optimizer.lr;
  options.warmup_steps = recipe.optimizer.warmup_steps;
  options.weight_decay = recipe.optimizer.weight_decay;
  options.decays_all = true;
  options.clip_grad = recipe.optimizer.clip;

  options.output = state_folder(recipe);
  options.state_only = true;
  options.resume = resumes;
  options.save_every = recipe.save_every.value_or(course.steps_per_epoch);
  options.keep = 1;

  const bool on_gpu = recipe.wants_gpu && Compute::has_gpu();
  if (recipe.wants_gpu && !on_gpu) check_for_unused_gpu("device=cpu");
  if (recipe.wants_gpu && !on_gpu)
    log::warn("device is cuda, but there is no GPU to use (`graft doctor` says why); training on the CPU");
  options.compute.device = on_gpu ? "cuda" : "cpu";
  options.compute.precision = recipe.fp32 ? "fp32" : "auto";
  options.tensor_parallel_size = recipe.tensor_parallel_size;
  options.use_distributed_optimizer = recipe.kind.full && data_ranks > 1;
  return options;
}

class RecipeRun final : public FineTuning {
 public:
  RecipeRun(const Recipe& recipe, TrainOptions& options, const parallel::Launch& launch, parallel::Groups groups,
            Course course, OutputFolder output)
      : FineTuning(options, launch, groups, std::move(course)),
        recipe_(recipe),
        output_(std::move(output)),
        epochs_(recipe) {
    output_.settle(run_state, checkpoint ? std::optional(checkpoint->step / steps_per_epoch()) : std::nullopt);
    measure_saves();
    const OptimizerSettings& adam = recipe.optimizer;
    const train::LearningRate rate{
        .peak = adam.lr, .steps = loop_settings.steps, .warmup_steps = adam.warmup_steps, .cycles = adam.cycles};
    loop_settings.update = [rate, adam](int64_t done, int64_t) {
      return kernels::AdamWStep{.lr = rate.after(done),
                                .weight_decay = adam.weight_decay,
                                .beta1 = adam.beta1,
                                .beta2 = adam.beta2,
                                .epsilon = adam.epsilon};
    };
    if (adam.warmup_steps >= loop_settings.steps) {
      log::warn("lr_scheduler.num_warmup_steps is {}, and the run has only {} steps, so it never reaches its rate",
                adam.warmup_steps, loop_settings.steps);
    }
  }

 private:
  std::string_view resume_option() const override { return "resume_from_checkpoint=True"; }

  // While the decoder is still whole.
  void measure_saves() {
    constexpr int64_t kStateBytesPerParameter = 12;  // The weight and AdamW's two moments, in fp32.
    int64_t in_model = 0;
    for (const model::MergedTensor& tensor : model::merge(decoder, recipe_.checkpoint_dir).tensors)
      in_model += c10::multiply_integers(tensor.shape);
    int64_t in_adapter = 0;
    for (const auto& [name, tensor] : model::adapter_tensors(decoder))
      in_adapter += tensor.defined() ? tensor.numel() : 0;
    epoch_bytes_ = epochs_.bytes(in_model, in_adapter);
    state_bytes_ = kStateBytesPerParameter * (adapter ? in_adapter : in_model);
  }

  // The most that the rest of the run adds to the disk at any time, if it saves its state once more at `extra_save`.
  int64_t most_bytes_added(std::optional<int64_t> extra_save) const {
    const int64_t done = checkpoint ? checkpoint->step : 0;
    const auto bytes_of_epochs_until = [&](int64_t step) {
      int64_t bytes = 0;
      for (int64_t epoch = done / steps_per_epoch(); epoch < step / steps_per_epoch(); ++epoch)
        bytes += output_.has_saved(epoch) ? 0 : epoch_bytes_;
      return bytes;
    };
    // No state is saved after the last step. A new state is whole before the old one is removed.
    const int64_t last_regular = (loop_settings.steps - 1) / loop_settings.save_every;
    const int64_t saves = std::max<int64_t>(last_regular - done / loop_settings.save_every, 0) + (extra_save ? 1 : 0);
    const int64_t on_disk = checkpoint ? 1 : 0;
    const auto added_states = [&](int64_t most) { return (std::min(on_disk + saves, most) - on_disk) * state_bytes_; };
    return std::max(
        bytes_of_epochs_until(extra_save.value_or(last_regular * loop_settings.save_every)) + added_states(2),
        bytes_of_epochs_until(loop_settings.steps) + added_states(1));
  }

  void check_room_on_disk() const {
    std::error_code unknown;
    const fs::space_info space = fs::space(recipe_.epochs_dir, unknown);
    if (unknown || space.capacity == 0) return;  // Some network file systems give no figures.
    const auto available = static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
    if (const int64_t needed = most_bytes_added({}); needed > available) {
      throw InputError(
          "output_dir: {} has {} free, but the run needs {} ({} for each epoch, and {} for the state, twice while it "
          "is "
          "replaced); choose a larger disk, or fewer epochs",
          recipe_.epochs_dir.string(), format_bytes(available), format_bytes(needed), format_bytes(epoch_bytes_),
          format_bytes(state_bytes_));
    }
    if (const int64_t needed = most_bytes_added(loop_settings.steps - 1); needed > available) {
      log::warn("output_dir: {} has {} free, which is enough to finish; but stopping to resume later may need {}",
                recipe_.epochs_dir.string(), format_bytes(available), format_bytes(needed));
    }
  }

  void save_epoch(int64_t epoch, const train::Trainer& trainer) {
    const auto write = [&](const fs::path& folder) {
      epochs_.write(folder, decoder, adapter ? &*adapter : nullptr, trainer);
    };
    // Ranks that don't share the output folder would disagree on has_saved, so they follow the first.
    const Tensor is_saved = at::tensor(int64_t{launch.rank == 0 && output_.has_saved(epoch) ? 1 : 0});
    groups.all.largest(is_saved);
    if (is_saved.item<int64_t>() != 0)
      return log::info("{} was saved by an earlier start of this run, and stays",
                       epoch_folder(recipe_, epoch).string());
    if (launch.rank > 0) return write({});
    const Stopwatch watch;
    log::info("Starting checkpoint save...");
    output_.save(epoch, write);
    report_epoch(epoch_folder(recipe_, epoch));
    log::info("Checkpoint saved in {:.2f} seconds.", watch.seconds());
  }

  void set_hooks(train::LoopHooks& hooks) override {
    FineTuning::set_hooks(hooks);
    hooks.after_step = [this](const train::Trainer& trainer, int64_t step) {
      if (step % steps_per_epoch() == 0) save_epoch(step / steps_per_epoch() - 1, trainer);
    };
    if (launch.rank > 0) return;
    output_.remove_unfinished_epoch();
    check_room_on_disk();
    output_.open();
    hooks.record = [this, record = hooks.record, metrics = std::make_shared<MetricLog>(recipe_)](const Json& line) {
      record(line);
      report(line, *metrics);
    };
  }

  void report(const Json& line, MetricLog& metrics) const {
    const int64_t step = line.at("step");
    if (line.contains("eval_loss")) return metrics.write(step, {{"val_loss", line["eval_loss"]}});
    // The label of torchtune's progress bar, which people look for in a pod's log.
    if (!log::is_terminal())
      log::info("{}|{}|Loss: {}", (step - 1) / steps_per_epoch() + 1, step, python_text(line.at("loss")));
    if (step % recipe_.log_every != 0) return;
    const double rate = line.at("trained_tokens").get<double>() / line.at("seconds").get<double>();
    Json values = {{"loss", line.at("loss")},
                   {"lr", loop_settings.update(step, step).lr},  // The next step's.
                   {"tokens_per_second_per_gpu", rate / static_cast<double>(launch.size)}};
    if (recipe_.optimizer.clip > 0) values["grad_norm"] = line.at("grad_norm");
    metrics.write(step, values);
  }

  void after_steps(const train::Trainer& /*trainer*/, const train::LoopHooks& /*hooks*/, Outcome& outcome) override {
    const std::string folder = epoch_folder(recipe_, recipe_.epochs - 1);
    outcome.text.replace(outcome.text.find(common.output), common.output.size(), folder);
    if (adapter && !recipe_.adapter_only)
      log::info("{0} is the merged model, and {0}/{1} is the adapter alone", folder, formats::kAdapterSubfolder);
  }

  const Recipe& recipe_;
  OutputFolder output_;
  EpochWriter epochs_;
  int64_t epoch_bytes_ = 0;
  int64_t state_bytes_ = 0;
};

// Messages that come from `train` name its flags.
std::string with_config_keys(std::string message) {
  constexpr std::pair<std::string_view, std::string_view> kKeys[] = {
      {"--lr", "optimizer.lr"},
      {"--lora-rank", "model.lora_rank"},
      {"--lora-alpha", "model.lora_alpha"},
      {"--weight-decay", "optimizer.weight_decay"},
      {"--warmup-steps", "lr_scheduler.num_warmup_steps"},
      {"--resume", "resume_from_checkpoint=True"},
      {"--output ", "output_dir: "},
      {"--tensor-parallel-size", "tensor_parallel_dim"},
      {"--max-length", "tokenizer.max_seq_len"}};
  // The two ways out of a checkpoint that is of a different run.
  if (const size_t advice = message.find("start a new run from its weights"); advice != std::string::npos) {
    message.replace(advice, std::string::npos,
                    "start a new run in another output_dir, with the last epoch_N as its checkpointer.checkpoint_dir");
  }
  if (const size_t advice = message.find("`--config "); advice != std::string::npos)
    message.replace(advice, message.find('`', advice + 1) + 1 - advice, "the config in torchtune_config.yaml");
  for (const auto& [flag, key] : kKeys) {
    for (size_t at = message.find(flag); at != std::string::npos; at = message.find(flag, at))
      message.replace(at, flag.size(), key);
  }
  return message;
}

int train_as_rank(const Recipe& recipe) {
  const parallel::Launch launch = parallel::detect_launch();
  const parallel::World world(launch, recipe.tensor_parallel_size);
  log::info("Running {} with resolved config:\n\n{}", recipe.kind.class_name,
            yaml_text(recipe.used, KeyOrder::kSorted));
  for (const std::string& notice : recipe.notices) log::warn("{}", notice);
  const int64_t vocabulary = read_base(recipe).vocabulary;
  OutputFolder output(recipe);

  const int64_t data_ranks = world.groups().data.size();
  Course course = load_course(recipe, vocabulary, data_ranks, launch.threads());
  const OptimizerSettings& adam = recipe.optimizer;
  course.settings = Json{course.steps_per_epoch, adam.beta1, adam.beta2, adam.epsilon, adam.cycles}.dump();
  TrainOptions options = train_options(recipe, course, data_ranks, output.resumes());
  const Outcome outcome = RecipeRun(recipe, options, launch, world.groups(), std::move(course), std::move(output)).go();
  return launch.rank > 0 ? outcome.status : outcome.print(false);
}

}  // namespace

int run_command(Arguments arguments) {
  const auto [torchrun, recipe] = read_invocation(arguments);
  if (recipe.kind.distributed) {
    for (const auto& [name, value] : torchrun.for_launcher(environment())) setenv(name.c_str(), value.c_str(), 1);
    std::vector<std::string> command = {"run"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const parallel::CountGpus count_gpus = recipe.wants_gpu ? Compute::gpu_count : nullptr;
    if (const auto status = parallel::start_local_ranks(std::nullopt, command, count_gpus)) return *status;
  } else if (const std::string nodes = environment()["PET_NNODES"];
             (!nodes.empty() && nodes != "1") || parallel::detect_launch().size > 1) {
    throw InputError("{} was started as several processes, which would each train a copy; use the distributed recipe",
                     recipe.kind.name);
  }
  try {
    return train_as_rank(recipe);
  } catch (const InputError& error) {
    throw InputError("{}", with_config_keys(error.what()));
  } catch (const Error& error) {
    throw Error("{}", with_config_keys(error.what()));
  }
}

}  // namespace graft::cli::tune
