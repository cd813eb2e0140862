// `tune run`: a recipe, translated onto `graft train`.
#include "base/log.h"
#include "cli/fine_tuning.h"
#include "cli/tune/commands.h"
#include "cli/tune/epoch_folder.h"
#include "cli/tune/invocation.h"
#include "cli/tune/metric_log.h"
#include "cli/tune/samples.h"
#include "cli/unused_gpu.h"
#include "train/learning_rate.h"

namespace graft::cli::tune {
namespace {

fs::path state_folder(const Recipe& recipe) { return recipe.epochs_dir / "recipe_state"; }

bool is_inside(const fs::path& path, const fs::path& folder) {
  const auto whole = [](const fs::path& each) { return fs::weakly_canonical(fs::absolute(each)); };
  return *whole(path).lexically_relative(whole(folder)).begin() != "..";
}

void check_weight_files(const Recipe& recipe) {
  const std::set<std::string> read = weight_files(recipe.checkpoint_dir);
  const std::set<std::string> named(recipe.checkpoint_files.begin(), recipe.checkpoint_files.end());
  // To resume, torchtune's full recipes name the last epoch's files; here the weights are in the state.
  if (named.empty() || named == read || (recipe.resume && recipe.kind.full)) return;
  for (const std::string& name : named) {
    if (!read.contains(name) && fs::exists(recipe.checkpoint_dir / name)) {
      throw InputError(
          "checkpointer.checkpoint_files names {}, but only a folder's own model.safetensors, or the shards in its "
          "index, can be read; make checkpointer.checkpoint_dir the folder of those weights",
          name);
    }
  }
  log::warn("checkpointer.checkpoint_files aren't the files in {}; reading {}", recipe.checkpoint_dir.string(),
            hub::a_few({read.begin(), read.end()}));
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

void check_folders(const Recipe& recipe) {
  if (is_inside(recipe.epochs_dir, recipe.checkpoint_dir))
    throw InputError("output_dir: {} is inside checkpointer.checkpoint_dir; choose another",
                     recipe.epochs_dir.string());
  for (int64_t epoch = 0; epoch < recipe.epochs && fs::exists(recipe.epochs_dir); ++epoch) {
    if (const fs::path folder = epoch_folder(recipe, epoch); is_inside(recipe.checkpoint_dir, folder))
      throw InputError("output_dir: the run would replace {}, which it starts from; choose another", folder.string());
  }
  check_not_in_use(state_folder(recipe));
  const bool has_state = !train::Checkpoints(state_folder(recipe), 1).steps().empty();
  const bool has_result = fs::exists(epoch_folder(recipe, 0));
  if (recipe.resume && has_result && !has_state) {
    throw InputError(
        "resume_from_checkpoint: {} has no state of Graft's. A run saves none after its last epoch, and torchtune's "
        "recipe_state.pt can't be read; to go on from an epoch_N, make it the checkpointer.checkpoint_dir of a new run",
        state_folder(recipe).string());
  }
  if (recipe.resume && !has_state) log::warn("resume_from_checkpoint: there is nothing to resume, so the run starts");
  if (!recipe.resume && (has_state || has_result))
    log::warn("output_dir: {} holds an earlier run, which this one replaces", recipe.epochs_dir.string());
}

TrainOptions train_options(const Recipe& recipe, const Course& course, int64_t data_ranks) {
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
  options.resume = recipe.resume;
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
            Course course)
      : FineTuning(options, launch, groups, std::move(course)), recipe_(recipe) {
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

  void set_hooks(train::LoopHooks& hooks) override {
    FineTuning::set_hooks(hooks);
    hooks.after_step = [this](const train::Trainer& trainer, int64_t step) {
      if (step % steps_per_epoch() == 0)
        save_epoch(recipe_, step / steps_per_epoch() - 1, decoder, adapter ? &*adapter : nullptr, trainer);
    };
    if (launch.rank > 0) return;
    fs::create_directories(recipe_.output_dir);
    write_file(recipe_.output_dir / "torchtune_config.yaml", yaml_text(recipe_.given));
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
    if (!adapter || recipe_.adapter_only) return;
    log::info(
        "{} holds both the merged model and the adapter, so transformers' from_pretrained on it applies the adapter "
        "twice. Move adapter_* out of it first, or load it onto the base with PeftModel.from_pretrained",
        folder);
  }

  const Recipe& recipe_;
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
  check_folders(recipe);

  const int64_t data_ranks = world.groups().data.size();
  Course course = load_course(recipe, vocabulary, data_ranks, launch.threads());
  const OptimizerSettings& adam = recipe.optimizer;
  course.settings = Json{course.steps_per_epoch, adam.beta1, adam.beta2, adam.epsilon, adam.cycles}.dump();
  TrainOptions options = train_options(recipe, course, data_ranks);
  const Outcome outcome = RecipeRun(recipe, options, launch, world.groups(), std::move(course)).go();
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
