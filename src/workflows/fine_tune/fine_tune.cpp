#include "workflows/fine_tune/fine_tune.h"

#include <fmt/ranges.h>

#include "base/home_paths.h"
#include "base/log.h"
#include "base/plural.h"
#include "base/spelling.h"
#include "data/report.h"
#include "import/gguf_folder.h"
#include "model/adapters/saving.h"
#include "options/option_file.h"
#include "train/sampler.h"
#include "workflows/export/after_training.h"
#include "workflows/fine_tune/consulted_model.h"
#include "workflows/fine_tune/model.h"
#include "workflows/fine_tune/model_card.h"
#include "workflows/fine_tune/schedule.h"
#include "workflows/fine_tune/workload.h"
#include "workflows/rollouts/rewards.h"
#include "workflows/rollouts/sampled_rows.h"
#include "workflows/run/memory.h"
#include "workflows/run/planning.h"
#include "workflows/run/resuming.h"

namespace graft::workflows {
namespace {

constexpr std::string_view kTrainCommand = "train";

// A resumed run takes the earlier run's values for the options that the user left open and that were resolved then.
// Returns the earlier settings, or null if there are none to inherit.
Json inherit_settings(FineTuneSpec& spec, const Start& start) {
  if (!start.checkpoint) return nullptr;
  const Json& earlier = earlier_settings(kTrainCommand, *start.checkpoint);
  if (spec.full() != (earlier.at("method") == "full")) return nullptr;
  if (const Json& length = earlier.at("max-length"); !spec.data.max_length && !length.is_null())
    spec.data.max_length = length;
  if (spec.run.compute.precision == "auto") spec.run.compute.precision = earlier.at("precision");
  return earlier;
}

// Makes local paths absolute, so that run.yaml means the same from any folder.
void make_absolute(std::vector<std::string>& sources) {
  for (std::string& source : sources) {
    if (source.find("://") == std::string::npos) source = fs::absolute(source).lexically_normal().string();
  }
}

// The options that the objective decides, unless the user has.
void apply_objective(FineTuneSpec& spec) {
  ObjectiveSpec& objective = spec.objective;
  spec.data.kind = objective.row_kind();
  if (!spec.lr) spec.lr = objective.usual_lr(spec.full());
  std::ranges::transform(objective.rewards, objective.rewards.begin(), absolute_reward);
  if (objective.is_supervised()) {
    spec.run.recorded_instead["objective"] = "sft";
    return;
  }
  // With dropout, the policy would differ from its own reference and from the sampler.
  spec.run.hidden_dropout = spec.run.hidden_dropout.value_or(0);
  spec.run.attention_dropout = spec.run.attention_dropout.value_or(0);
}

void check_objective_suits_rows(const FineTuneSpec& spec, const TrainingData& data, const DataSurvey& training) {
  const ObjectiveSpec& objective = spec.objective;
  const int64_t bad = training.rejected_rows, good = std::ssize(data.training.examples) - bad;
  // KTO's authors advise that the good rows' total weight be 1 to 4/3 times the bad rows'.
  if (objective.name == "kto" && (std::min(good, bad) == 0 || std::max(good, bad) > 2 * std::min(good, bad)) &&
      objective.desirable_weight == objective.undesirable_weight) {
    log::warn("{} answers are good and {} are bad; {} and {} can give both kinds the same total weight", good, bad,
              spell("desirable-weight"), spell("undesirable-weight"));
  }
  if (objective.name == "distill" && training.prompts > 0 && objective.kd_ratio < 1) {
    throw InputError("{} would teach the student its own samples, since {} no answer; leave it out",
                     spell("kd-ratio", *objective.kd_ratio),
                     training.prompts == 1 ? "a row has" : fmt::format("{} rows have", training.prompts));
  }
}

SamplingSettings sampling_of(const ObjectiveSpec& objective, const ModelText& text, int64_t max_length) {
  return {.sampling = {.temperature = objective.temperature.value(),
                       .top_k = objective.top_k.value(),
                       .top_p = objective.top_p.value()},
          .stops = text.stops,
          .max_completion_length = objective.max_completion_length.value(),
          .max_length = max_length};
}

TrainingData read_training_data(FineTuneSpec& spec, const LoadedModel& model) {
  const std::vector<double> shares = spec.data.shares();
  const auto load = [&](std::vector<std::string>& sources, data::Split split) {
    data::Dataset dataset = spec.data.load(sources, split, model.trained.decoder.config, model.trained.vocabulary(),
                                           model.text.format, spec.run.compute.thread_count());
    make_absolute(sources);
    return dataset;
  };
  TrainingData data{.training = load(spec.data.sources, data::Split::kTrain)};
  if (!spec.eval_data.empty()) data.validation = load(spec.eval_data, data::Split::kValidation);
  if (spec.eval_split.value_or(0) > 0)
    data.validation = hold_out(data.training, *spec.eval_split, derive(spec.seed, "split"));
  const auto sample_with = [&](auto sampler) {
    const int64_t repeats = spec.objective.num_iterations.value_or(1);
    data.steps_per_epoch = sampler.steps_per_epoch() * repeats;
    data.rows_of = [sampler, repeats](int64_t step) mutable { return sampler.rows_of((step - 1) / repeats + 1); };
  };
  const uint64_t key = derive(spec.seed, "order");
  if (shares.empty()) {
    sample_with(train::EpochSampler(std::ssize(data.training.examples), spec.batch_size, !spec.no_shuffle, key));
    return data;
  }
  const std::vector<int64_t> sizes = data.training.source_sizes();
  if (const auto empty = std::ranges::find(sizes, 0); empty != sizes.end()) {
    throw InputError("{}: {} has no row to train on; leave it out", spell("data-weights"),
                     spec.data.sources[empty - sizes.begin()]);
  }
  sample_with(train::MixtureSampler(sizes, shares, spec.batch_size, !spec.no_shuffle, key));
  return data;
}

RowSource row_source_of(const std::shared_ptr<const TrainingData>& data, int64_t seed) {
  RowSource source;
  source.training = [data, seed](int64_t step) {
    const uint64_t step_key = derive(derive(seed, "dropout"), step);
    const auto rows = std::make_shared<const std::vector<int64_t>>(data->rows_of(step));
    return train::StepRows({rows->size(), [data, rows](size_t i) { return data->training.examples[(*rows)[i]]; }},
                           [step_key, rows](size_t i) { return derive(step_key, (*rows)[i]); });
  };
  source.name_rows = [data](int64_t step) {
    std::vector<std::string> places;
    for (const int64_t row : data->rows_of(step)) places.push_back(data->training.places()[row]);
    return fmt::format("{}", fmt::join(places, ", "));
  };
  if (!data->validation.examples.empty()) source.validation = [data](int64_t) { return data->validation.examples; };
  return source;
}

void check_planned_export(const FineTuneSpec& spec, const LoadedModel& model) {
  if (spec.export_target.empty()) return;
  const ModelToTrain& trained = model.trained;
  std::optional<formats::PeftAdapter> peft = trained.peft;
  if (peft) peft->tensors = model::adapter_tensors(trained.decoder, trained.adapter);
  check_train_export(spec.export_target,
                     {trained.decoder, trained.adapter, peft ? &*peft : nullptr, model.base.path, model.text.folder,
                      model.text.stops, spec.quantized()},
                     spec.run.output);
}

std::string model_card_of(const FineTuneSpec& spec, const LoadedModel& model, const TrainingData& data) {
  const int64_t vocabulary = model.trained.vocabulary();
  const std::optional<data::TextFormat>& format = model.text.format;
  return ModelCard{.base_name = public_model_name(model.base.name),
                   .base_repository = model.base.revision.empty() ? "" : model.base.repository(),
                   .data_sources = spec.data.sources,
                   .base_is_gguf = importing::gguf_file_in(model.base.path).has_value(),
                   .method = spec.method,
                   .objective = spec.objective.name,
                   .rows = data.training.examples.size(),
                   .is_adapter = model.trained.peft.has_value(),
                   .on_nf4 = model.trained.quantized,
                   .grown_vocabulary = vocabulary > model.base_vocabulary ? std::optional(vocabulary) : std::nullopt,
                   .has_tokenizer = format.has_value(),
                   .has_chat_template = format && format->chat_template,
                   .is_multimodal = model.trained.decoder.config.is_multimodal}
      .markdown();
}

// A template file is recorded as the run's own copy, since the original may change or be out of a colleague's reach.
void record_template_copy(FineTuneSpec& spec, const Files& saved) {
  const std::string& given = spec.text.chat_template;
  if (!saved.contains(kTemplateFile) || !fs::exists(given) || fs::is_directory(given)) return;
  spec.run.recorded_instead["chat-template"] =
      fs::absolute(fs::path(spec.run.output) / kTemplateFile).lexically_normal().string();
}

// Checkpoints store this text and compare it on resuming, so its format must never change.
std::string recipe_fingerprint(const FineTuneSpec& spec, int64_t steps_per_epoch) {
  if (!spec.recipe) return "";
  const kernels::AdamWStep& adam = spec.recipe->adam;
  return Json{steps_per_epoch, adam.beta1, adam.beta2, adam.epsilon, spec.recipe->cosine_cycles}.dump();
}

Report describe_fine_tuning(const FineTuneSpec& spec, const LoadedModel& model, const TrainingData& data, int64_t steps,
                            const std::string& length_note) {
  std::string lines = fmt::format(
      "model:   {} ({}), by {}{}\ndata:    {}\n", model.base.name, model.trained.decoder.config.family, spec.method,
      spec.objective.is_supervised() ? "" : " and " + spec.objective.name, data::summarize(data.training));
  if (!data.validation.examples.empty()) lines += fmt::format("eval:    {}\n", data::summarize(data.validation));
  lines += fmt::format("steps:   {} of {}{}{}\n", steps,
                       counted(spec.batch_size, data::is_pair(spec.data.kind)               ? "pair"
                                                : spec.data.kind == data::RowKind::kPrompts ? "prompt"
                                                                                            : "row"),
                       length_note.empty() ? "" : ": ", length_note);
  return {.json = {{"rows", data.training.examples.size()},
                   {"epochs", static_cast<double>(steps) / static_cast<double>(data.steps_per_epoch)},
                   {"tokens", data.training.totals.tokens},
                   {"trained_tokens", data.training.totals.trained_tokens}},
          .text = lines};
}

}  // namespace

Plan plan_fine_tuning(FineTuneSpec spec, const Host& host) {
  spec.check();
  spec.run.check();
  apply_objective(spec);
  Start start = find_start(spec.run);
  const Json inherited = inherit_settings(spec, start);
  // A template may write the date. The run keeps its first day's, or its rows would differ when it is resumed.
  spec.text.date = data::local_date();
  if (start.checkpoint) spec.text.date = start.checkpoint->state.at("run").value("date", spec.text.date);
  spec.run.compute.place_on(host.launch);
  auto backend = spec.run.compute.start(spec.full() ? Work::kTrainedWeights : Work::kFrozenWeights);

  LoadedModel model = load_for_fine_tuning(spec, host.groups);
  const int64_t vocabulary = model.trained.vocabulary();
  SavedFiles files{.tokenizer_and_config = read_tokenizer_and_config(model.trained, model.base.path, model.text),
                   .base_vocabulary = model.base_vocabulary,
                   .vocabulary = vocabulary};

  const auto data = std::make_shared<const TrainingData>(spec.recipe ? std::move(spec.recipe->data)
                                                                     : read_training_data(spec, model));
  const DataSurvey training = survey(data->training, vocabulary);
  const DataSurvey validation = survey(data->validation, vocabulary);
  train::ObjectiveSettings objective =
      spec.objective.resolve(data->training.totals.trained_tokens > 0, data->training.max_length);
  if (spec.recipe && spec.recipe->objective) objective = *spec.recipe->objective;
  check_objective_suits_rows(spec, *data, training);
  train_unlearned_tokens(model, training, spec, start);
  Consulted consulted = load_consulted_model(
      spec, objective, model,
      std::max(longest_sequence(spec, data->training, training), longest_sequence(spec, data->validation, validation)),
      host.groups);
  check_planned_export(spec, model);
  files.model_card = model_card_of(spec, model, *data);
  const bool writes_date = model.text.format && model.text.format->clock != data::TextFormat::Clock::kNone;
  // The tokenizer is large, and must not count in the memory plan unless rewards need it.
  if (spec.objective.rewards.empty()) model.text.format.reset();

  std::optional<int64_t> earlier_steps;
  if (start.checkpoint) earlier_steps = start.checkpoint->state.at("run").at("steps").get<int64_t>();
  const std::string length_note = choose_length(spec, *data, earlier_steps);
  const bool samples = training.prompts + validation.prompts > 0;
  const train::LoopSettings loop = resolve_schedule(spec, data->steps_per_epoch, samples, inherited);

  Json identity = identify_run(kTrainCommand, spec.recorded_options(),
                               {{"model", model.base_fingerprint},
                                {"starting adapter", model.starting_adapter_checksum},
                                {"training data", training.fingerprint},
                                {"validation data", validation.fingerprint},
                                {"teacher or reference", consulted.fingerprint},
                                {"recipe", recipe_fingerprint(spec, data->steps_per_epoch)}},
                               loop.steps);
  if (writes_date) identity["date"] = spec.text.date;
  if (start.checkpoint) check_same_run(identity, *start.checkpoint, spec.run.wording);
  if (earlier_steps && *earlier_steps != loop.steps) {
    log::warn("the run had {} and now has {}; from here the learning rate follows the new length",
              counted(*earlier_steps, "step"), loop.steps);
  }
  record_template_copy(spec, files.tokenizer_and_config);
  files.run_yaml = to_yaml(spec.recorded_options(), spec.run.recorded_instead);

  const Report description = describe_fine_tuning(spec, model, *data, loop.steps, length_note);
  Plan plan{.spec = spec.run,
            .start = std::move(start),
            .backend = std::move(backend),
            .model = std::move(model.trained),
            .objective = objective,
            .consulted = std::move(consulted.model),
            .rows = row_source_of(data, spec.seed),
            .trainer = trainer_settings_of(spec.run),
            .loop = loop,
            .identity = identity,
            .files = std::move(files),
            .description = description};
  plan_memory(
      plan, host,
      {workload_of(spec, plan, *data, training, validation), spec.micro_batch_tokens, spec.run.memory_budget()});
  if (!samples) return plan;

  SamplingSettings sampling = sampling_of(spec.objective, model.text,
                                          std::min(data->training.max_length, plan.model.decoder.config.max_positions));
  sampling.cache_bytes = plan.memory.cache_bytes;
  if (spec.objective.rewards.empty()) {
    answer_prompts(plan.rows, sampling, spec.seed);
  } else {
    reward_completions(plan.rows, sampling, spec, data, model.text.format.value().tokenizer, loop.steps,
                       host.groups.all);
  }
  return plan;
}

}  // namespace graft::workflows
