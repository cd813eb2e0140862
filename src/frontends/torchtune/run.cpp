#include "frontends/torchtune/run.h"

#include "base/log.h"
#include "base/plural.h"
#include "formats/model_weights.h"
#include "frontends/torchtune/dataset/samples.h"
#include "frontends/torchtune/observers.h"
#include "hub/hub.h"
#include "model/families/families.h"
#include "workflows/fine_tune/fine_tune.h"
#include "workflows/inputs/unused_gpu.h"
#include "workflows/run/run.h"

namespace graft::torchtune {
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

workflows::Compute compute_of(const Recipe& recipe) {
  const bool on_gpu = recipe.wants_gpu && workflows::Compute::has_gpu();
  if (recipe.wants_gpu && !on_gpu) {
    workflows::check_for_unused_gpu();
    log::warn("device is cuda, but there is no GPU to use (`graft doctor` says why); training on the CPU");
  }
  return {.device = on_gpu ? "cuda" : "cpu", .precision = recipe.fp32 ? "fp32" : "auto"};
}

workflows::Wording wording_of(const Recipe& recipe) {
  return {.result_folder = epoch_folder(recipe, recipe.epochs - 1).string(),
          .saved_settings = "the config in torchtune_config.yaml",
          .new_run_advice =
              "start a new run in another output_dir, with the last epoch_N as its checkpointer.checkpoint_dir"};
}

workflows::FineTuneSpec spec_of(const Recipe& recipe, workflows::TrainingData data, int64_t data_ranks, bool resumes) {
  const OptimizerSettings& optimizer = recipe.optimizer;
  workflows::FineTuneSpec spec{.run = {.output = state_folder(recipe).string(),
                                       .hidden_dropout = 0.0,
                                       .attention_dropout = 0.0,
                                       .clip_grad = optimizer.clip,
                                       .save_every = recipe.save_every.value_or(data.steps_per_epoch),
                                       .keep = 1,
                                       .tensor_parallel_size = recipe.tensor_parallel_size,
                                       .use_distributed_optimizer = recipe.kind.full && data_ranks > 1,
                                       .fully_sharded = recipe.fully_sharded,
                                       .compute = compute_of(recipe),
                                       .resume = resumes,
                                       .decays_all = true,
                                       .state_only = true,
                                       .wording = wording_of(recipe)},
                               .model = fs::absolute(recipe.checkpoint_dir).string(),
                               .method = "full",
                               .batch_size = std::ssize(data.rows_of(1)),
                               .epochs = recipe.epochs,
                               .seed = recipe.seed,
                               .no_shuffle = !recipe.shuffle,
                               .lr = optimizer.lr,
                               .warmup_steps = optimizer.warmup_steps,
                               .weight_decay = optimizer.weight_decay,
                               .eval_every = recipe.validate_every};
  if (const auto& lora = recipe.lora) {
    spec.method = std::string(lora->quantized ? "q" : "") + (lora->dora ? "dora" : "lora");
    spec.adapter = {.rank = lora->rank, .alpha = lora->alpha, .dropout = lora->dropout, .targets = lora->targets};
  }
  spec.recipe =
      workflows::RecipeSpec{.data = std::move(data),
                            .adam = {.beta1 = optimizer.beta1, .beta2 = optimizer.beta2, .epsilon = optimizer.epsilon},
                            .cosine_cycles = optimizer.cycles,
                            .objective = recipe.objective};
  const std::string consulted = recipe.consulted_dir.empty() ? "" : fs::absolute(recipe.consulted_dir).string();
  if (!consulted.empty() && !fs::exists(recipe.consulted_dir / "config.json")) {
    throw InputError("{}.checkpoint_dir: {} has no config.json; `tune download` fetches a model",
                     recipe.kind.full ? "ref_checkpointer" : "teacher_checkpointer", recipe.consulted_dir.string());
  }
  // The options record the objective, so that a resumed run is checked against it.
  if (const auto* dpo = std::get_if<train::PairSettings>(&recipe.objective)) {
    const bool is_hinge = dpo->terms[0].loss == train::PairSettings::Loss::kHinge;
    spec.objective = {.name = "dpo",
                      .beta = dpo->beta,
                      .loss_types = {is_hinge ? "hinge" : "sigmoid"},
                      .label_smoothing = dpo->label_smoothing};
    spec.recipe->reference_model = consulted;
  } else if (auto* distillation = std::get_if<train::DistillationSettings>(&*spec.recipe->objective)) {
    spec.objective = {
        .name = "distill", .beta = distillation->beta, .teacher = consulted, .kd_ratio = distillation->ratio};
    distillation->torchtune_micro_batches = recipe.accumulation * data_ranks;
  }
  return spec;
}

}  // namespace

workflows::Outcome run_recipe(const Recipe& recipe, const workflows::Host& host) {
  log::info("Running {} with resolved config:\n\n{}", recipe.kind.class_name,
            yaml_text(recipe.used, KeyOrder::kSorted));
  for (const std::string& notice : recipe.notices) log::warn("{}", notice);
  const int64_t vocabulary = read_base(recipe).vocabulary;
  OutputFolder output(recipe);
  const int64_t data_ranks = host.groups.data.size();
  workflows::TrainingData data = load_training_data(recipe, vocabulary, data_ranks, host.launch.threads());
  const int64_t steps_per_epoch = data.steps_per_epoch;
  workflows::Plan plan =
      workflows::plan_fine_tuning(spec_of(recipe, std::move(data), data_ranks, output.resumes()), host);

  const EpochWriter writer(recipe);
  const std::optional<train::Checkpoint>& checkpoint = plan.start.checkpoint;
  output.identify_run(plan.identity, checkpoint ? std::optional(checkpoint->step / steps_per_epoch) : std::nullopt);
  std::vector<workflows::Observer> observers = {
      epoch_saver(recipe, plan, output, writer, steps_per_epoch, host.groups.all)};
  if (host.launch.rank == 0) observers.push_back(metric_logger(recipe, plan, steps_per_epoch, host.launch.size));
  if (recipe.optimizer.warmup_steps >= plan.loop.steps) {
    log::warn("lr_scheduler.num_warmup_steps is {}, and the run has only {}, so it never reaches its rate",
              recipe.optimizer.warmup_steps, counted(plan.loop.steps, "step"));
  }
  return workflows::run(plan, host, std::move(observers));
}

}  // namespace graft::torchtune
