#include "cli/fine_tuning.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/home_paths.h"
#include "base/log.h"
#include "cli/adapter_base.h"
#include "cli/model_card.h"
#include "cli/option_file.h"
#include "cli/train_export.h"
#include "data/report.h"
#include "model/adapter.h"
#include "model/identity.h"
#include "model/loading.h"
#include "model/new_tokens.h"
#include "train/sampler.h"

namespace graft::cli {
namespace {

constexpr std::string_view kTrainCommand = "train";

// So that run.yaml means the same from any folder.
void make_absolute(std::vector<std::string>& sources) {
  for (std::string& source : sources) {
    if (source.find("://") == std::string::npos) source = fs::absolute(source).lexically_normal().string();
  }
}

}  // namespace

FineTuning::FineTuning(TrainOptions& given, const parallel::Launch& launch, parallel::Groups groups,
                       std::optional<Course> course)
    : Run(given, launch, groups), options_(given) {
  if (checkpoint) options_.inherit(earlier_settings(kTrainCommand, *checkpoint));
  backend = options_.compute.start(options_.full() ? Work::kTrainedWeights : Work::kFrozenWeights);
  load_base();
  const std::string model_fingerprint = fmt::format("{:016x}", model::fingerprint(decoder, base_.path));
  text_ = load_model_text(base_.path, options_.full() ? fs::path() : put_on_adapter(), options_.text);
  options_.text.chat_template = text_.template_name;
  add_tokens();
  read_companions(text_.folder, text_.stops);
  const bool follows_recipe = course.has_value();
  course_ = course ? *std::move(course) : load_course();
  const Survey training = survey(course_.training, decoder.config.vocabulary);
  train_unlearned_tokens(training, follows_recipe);
  check_export();
  companions.model_card = model_card();
  text_.format.reset();

  resolve_length();
  run_state = describe_run(kTrainCommand, options_.of_run(),
                           {{"model", model_fingerprint},
                            {"starting adapter", start_checksum_},
                            {"training data", training.fingerprint},
                            {"validation data", survey(course_.validation, decoder.config.vocabulary).fingerprint},
                            {"recipe", course_.settings}},
                           loop_settings.steps);
  if (checkpoint) {
    check_same_run(run_state, *checkpoint);
    if (const int64_t earlier = checkpoint->state["run"].at("steps"); earlier != loop_settings.steps) {
      log::warn("the run had {} steps and now has {}; from here the learning rate follows the new length", earlier,
                loop_settings.steps);
    }
  }
  plan_memory(workload(training.shared_prefix), options_.micro_batch_tokens);
  companions.run_yaml = run_yaml();
}

void FineTuning::load_base() {
  // An unknown architecture is refused before its weights are downloaded.
  base_ = find_base_model(options_.model);
  if (formats::holds_adapter(base_.path) && !fs::exists(base_.path / "config.json")) {
    throw InputError("--model {}: is an adapter; give its base as --model, and it as --init-adapter", options_.model);
  }
  if (model::read_config(base_.path).prequantized && options_.full())
    throw InputError("--method full: {} is stored in NF4, which can't train; take the original model", options_.model);
  options_.model = base_.pinned();
  base_ = hub::resolve_model(options_.model);
  take_decoder(model::load_decoder(base_.path), base_.path, options_.full());
}

// Returns --init-adapter's folder, if there is one.
fs::path FineTuning::put_on_adapter() {
  AdapterOptions& given = options_.adapter;
  std::optional<formats::PeftAdapter> start;
  hub::ModelFolder folder;
  if (!given.init_adapter.empty()) {
    folder = hub::resolve_model(given.init_adapter);
    start = formats::read_peft_adapter(folder.path);
    given.init_adapter = folder.pinned();
    start_checksum_ = file_checksum(start->place);
  }
  std::string& method = options_.method;
  if (method.empty())
    method = std::string(start && trained_on_nf4(folder.path).value_or(false) ? "q" : "") +
             (start && start->config.dora ? "dora" : "lora");
  if (decoder.config.prequantized && !options_.quantized()) method = "q" + method;

  quantized = options_.quantized();
  // The method either was chosen or follows the adapter, so only the weights can be refused.
  const BaseInUse in_use{base_.name, model::identify(decoder), quantized, true, options_.allow_different_base};
  if (const auto difference = start ? check_adapter_base(folder.path, in_use) : std::nullopt)
    log::warn("--init-adapter: {}", *difference);
  formats::LoraConfig lora = given.resolve(method.ends_with("dora"), start ? &start->config : nullptr);
  lora = start ? model::continue_adapter(decoder, *start, lora.dropout)
               : model::start_adapter(decoder, lora, derive(options_.seed, "adapter"), given.blocks());
  adapter = {lora, base_.name, base_.revision, decoder.config.transposed_weights, {}, "the adapter"};
  adapter->base_record = formats::BaseRecord{in_use.weights, quantized};
  for (const model::Projection* each : decoder.projections()) {
    if (options_.quantized() && decoder.overlaid.contains(each->name + ".weight"))
      throw InputError("modules_to_save names {}, which --method {} keeps in NF4", each->name, method);
  }
  return folder.path;
}

void FineTuning::add_tokens() {
  model::NewTokens tokens{.first_new = decoder.config.vocabulary, .vocabulary = decoder.config.vocabulary};
  if (text_.format) {
    const text::Tokenizer& tokenizer = text_.format->tokenizer;
    tokens.first_new = text_.first_new_token;

    for (int64_t id = tokens.first_new; id < tokenizer.size(); ++id) tokens.ids.push_back(id);
    for (const std::string& token : options_.text.add_tokens) {
      // A vocabulary may spell it otherwise: " the" is "Ġthe".
      const auto id = tokenizer.find(token);
      tokens.ids.push_back(id ? *id : tokenizer.encode(token, text::Tokenizer::Specials::kNone).ids.back());
    }
  }
  for (const int64_t id : tokens.ids) tokens.vocabulary = std::max(tokens.vocabulary, id + 1);
  tokens.vocabulary = kernels::round_up(tokens.vocabulary, options_.embedding_multiple.value_or(1));
  if (!tokens.ids.empty() || tokens.vocabulary > decoder.config.vocabulary)
    model::add_tokens(decoder, tokens, adapter ? &adapter->config : nullptr);
}

void FineTuning::check_export() {
  if (options_.export_target.empty()) return;
  std::optional<formats::PeftAdapter> planned = adapter;
  if (planned) planned->tensors = model::adapter_tensors(decoder);
  check_train_export(
      options_.export_target,
      {decoder, planned ? &*planned : nullptr, base_.path, text_.folder, text_.stops, options_.quantized()},
      options_.output);
}

// A frozen row that pretraining never reached is like those of the other unused tokens, so no adapter can make the
// model write that token. Such rows train if the data teaches one, as a base model's <|im_end|>. So do those of markers
// that only prompts have, which the model could not tell from it.
void FineTuning::train_unlearned_tokens(const Survey& training, bool follows_recipe) {
  constexpr size_t kMostNamed = 8;
  const model::Projection& head = decoder.vocabulary.head;
  if (!adapter || head.adapter || adapter->config.saves(head.name)) return;
  std::vector<int64_t> ids = model::untrained_tokens(decoder, training.ids);
  const auto is_taught = [&](int64_t id) { return training.is_trained[id]; };
  if (std::ranges::none_of(ids, is_taught)) return;
  std::erase_if(ids, [&](int64_t id) {
    return !is_taught(id) && !(text_.format && text_.format->tokenizer.is_added(static_cast<int32_t>(id)));
  });
  std::vector<std::string> names;
  for (const int64_t id : std::span(ids).first(std::min(ids.size(), kMostNamed))) {
    const std::string token = text_.format ? text_.format->tokenizer.decode({static_cast<int32_t>(id)}) : "";
    names.push_back(token.empty() ? fmt::format("id {}", id) : fmt::format("{:?}", token));
  }
  const std::string listed = fmt::format("{}{}", fmt::join(names, ", "), ids.size() > kMostNamed ? " ..." : "");
  // A checkpoint has optimiser state for the rows that it trained and for no others, and torchtune trains none.
  if (follows_recipe ||
      (checkpoint && formats::read_peft_adapter(checkpoint->folder).config.token_ids == adapter->config.token_ids)) {
    log::warn("the base model never learned {}, and this run keeps their rows frozen; a new `graft train` trains them",
              listed);
    return;
  }
  log::info("the base model never learned {}, so their rows train too", listed);
  const int64_t vocabulary = decoder.config.vocabulary;
  model::add_tokens(decoder, {.ids = ids, .first_new = vocabulary, .vocabulary = vocabulary}, &adapter->config);
}

Course FineTuning::load_course() {
  const std::vector<double> shares = options_.input.shares();
  const auto load = [&](std::vector<std::string>& sources, data::Split split) {
    data::Dataset dataset =
        options_.input.load(sources, split, decoder.config, text_.format, options_.compute.thread_count());
    make_absolute(sources);
    return dataset;
  };
  Course course{.training = load(options_.input.data, data::Split::kTrain)};
  if (!options_.eval_data.empty()) course.validation = load(options_.eval_data, data::Split::kValidation);
  if (options_.eval_split.value_or(0) > 0)
    course.validation = hold_out(course.training, *options_.eval_split, derive(options_.seed, "split"));
  const auto draw_with = [&](auto sampler) {
    course.steps_per_epoch = sampler.steps_per_epoch();
    course.rows_of = [sampler](int64_t step) mutable { return sampler.rows_of(step); };
  };
  const uint64_t key = derive(options_.seed, "order");
  if (shares.empty()) {
    draw_with(
        train::EpochSampler(std::ssize(course.training.examples), options_.batch_size, !options_.no_shuffle, key));
    return course;
  }
  const std::vector<int64_t> sizes = course.training.source_sizes();
  if (const auto empty = std::ranges::find(sizes, 0); empty != sizes.end()) {
    throw InputError("--data-weights: {} has no row to train on; leave it out",
                     options_.input.data[empty - sizes.begin()]);
  }
  draw_with(train::MixtureSampler(sizes, shares, options_.batch_size, !options_.no_shuffle, key));
  return course;
}

void FineTuning::resolve_length() {
  std::optional<int64_t> earlier_steps;
  if (checkpoint) earlier_steps = checkpoint->state.at("run").at("steps").get<int64_t>();
  length_note_ = options_.choose_length(steps_per_epoch(), course_.training.totals.trained_tokens, earlier_steps);
  loop_settings = options_.resolve_loop(steps_per_epoch());
  loop_settings.validates_start = !options_.state_only;  // torchtune's logs have no validation before step 1.
}

// A template file is recorded as the run's own copy, since the original may change or be out of a colleague's reach.
std::string FineTuning::run_yaml() {
  const std::string& given = options_.text.chat_template;
  if (companions.of_model.contains(kTemplateFile) && fs::exists(given) && !fs::is_directory(given)) {
    options_.recorded_instead["chat-template"] =
        fs::absolute(fs::path(options_.output) / kTemplateFile).lexically_normal().string();
  }
  return to_yaml(options_.of_run(), options_.recorded_instead);
}

train::Workload FineTuning::workload(int64_t shared_prefix) const {
  const bool shares = options_.batch_size > 2 && decoder.packing(0, /*training=*/true).shares_prefix;
  return {.longest_row = course_.training.totals.most_together,
          .longest_validation_row = course_.validation.totals.most_together,
          .shared_prefix = shares ? shared_prefix : 0,
          .step_tokens = course_.training.totals.tokens / steps_per_epoch()};
}

Outcome FineTuning::describe() const {
  const data::Totals& totals = course_.training.totals;
  std::string lines = fmt::format("model:   {} ({}), by {}\ndata:    {}\n", base_.name, decoder.config.family,
                                  options_.method, data::summarize(course_.training));
  if (!course_.validation.examples.empty()) lines += fmt::format("eval:    {}\n", data::summarize(course_.validation));
  lines += fmt::format("steps:   {} of {} rows{}{}\n", loop_settings.steps, options_.batch_size,
                       length_note_.empty() ? "" : ": ", length_note_);
  return {.json = {{"rows", course_.training.examples.size()},
                   {"epochs", static_cast<double>(loop_settings.steps) / static_cast<double>(steps_per_epoch())},
                   {"tokens", totals.tokens},
                   {"trained_tokens", totals.trained_tokens}},
          .text = lines};
}

std::string FineTuning::model_card() const {
  const int64_t vocabulary = decoder.config.vocabulary;
  return ModelCard{
      .base_name = public_model_name(base_.name),
      .base_is_on_hub = !base_.revision.empty(),
      .method = options_.method,
      .rows = course_.training.examples.size(),
      .is_adapter = adapter.has_value(),
      .on_nf4 = quantized,
      .grown_vocabulary = vocabulary > companions.base_vocabulary ? std::optional(vocabulary) : std::nullopt,
      .has_tokenizer = text_.format.has_value(),
      .has_chat_template = text_.format && text_.format->chat_template}
      .markdown();
}

void FineTuning::set_hooks(train::LoopHooks& hooks) {
  hooks.rows = [this](int64_t step) {
    const uint64_t step_key = derive(derive(options_.seed, "dropout"), step);
    const auto rows = std::make_shared<const std::vector<int64_t>>(course_.rows_of(step));
    return train::StepRows({rows->size(), [this, rows](size_t i) { return course_.training.examples[(*rows)[i]]; }},
                           [step_key, rows](size_t i) { return derive(step_key, (*rows)[i]); });
  };
  hooks.name_rows = [this](int64_t step) {
    std::vector<std::string> places;
    for (const int64_t row : course_.rows_of(step)) places.push_back(course_.training.places()[row]);
    return fmt::format("{}", fmt::join(places, ", "));
  };
  if (!course_.validation.examples.empty()) hooks.validation = [this](int64_t) { return course_.validation.examples; };
}

}  // namespace graft::cli
