#include "cli/fine_tuning.h"

#include <fmt/ranges.h>
#include <malloc.h>

#include "base/checksum.h"
#include "base/log.h"
#include "base/system.h"
#include "cli/exporting.h"
#include "cli/resuming.h"
#include "cli/run_folder.h"
#include "model/adapter.h"
#include "model/loading.h"
#include "model/new_tokens.h"

namespace graft::cli {
namespace {

// So that run.yaml means the same from any folder.
void make_absolute(std::vector<std::string>& sources) {
  for (std::string& source : sources) {
    if (source.find("://") == std::string::npos) source = fs::absolute(source).lexically_normal().string();
  }
}

// Moves a seeded choice of the rows out of `training`. Both parts keep their order.
data::Dataset hold_out(data::Dataset& training, double share, uint64_t key) {
  const int64_t rows = std::ssize(training.examples);
  const int64_t count = std::max<int64_t>(1, std::llround(share * static_cast<double>(rows)));
  if (count >= rows) throw InputError("--eval-split {} leaves none of the {} rows to train on", share, rows);
  const std::vector<int64_t> ranks = train::permutation(rows, key);
  auto examples = std::exchange(training.examples, {});
  auto places = std::exchange(training.places, {});
  data::Dataset held_out;
  for (int64_t i = 0; i < rows; ++i) {
    data::Dataset& part = ranks[i] < count ? held_out : training;
    part.examples.push_back(std::move(examples[i]));
    part.places.push_back(std::move(places[i]));
  }
  return held_out;
}

int64_t longest_row(const data::Dataset& dataset) {
  int64_t longest = 0;
  for (const data::Example& example : dataset.examples) longest = std::max(longest, example.size());
  return longest;
}

}  // namespace

FineTuning::FineTuning(TrainOptions given) : options(std::move(given)) {
  options.check();
  if (!options.max_memory.empty()) budget_bytes = parse_size(options.max_memory, "--max-memory");
  if (!options.output.empty()) {
    const train::Checkpoints checkpoints(options.output, options.keep);
    checkpoints_seen = checkpoints.steps();
    if (options.resume) checkpoint = checkpoints.newest();
    check_output(options.output, options.resume, !checkpoints_seen.empty(), checkpoint.has_value());
  }
  if (checkpoint && options.full() == (checkpoint->state["run"]["settings"]["method"] == "full"))
    inherit_choices(options, *checkpoint);
  backend = options.compute.start(options.full() ? Work::kTrainedWeights : Work::kFrozenWeights);

  load_base();
  const uint64_t model_fingerprint = model::fingerprint(decoder, base.path);
  text = load_model_text(base.path, options.full() ? fs::path() : put_on_adapter(), options.text);
  if (!options.text.chat_template.empty()) options.text.chat_template = fs::absolute(options.text.chat_template);
  add_tokens();
  check_export();
  load_data();
  warn_of_untrained_tokens();
  text.format.reset();
  loop = options.resolve_loop(sampler().steps_per_epoch());
  const RunIdentity identity{fmt::format("{:016x}", model_fingerprint), start_checksum,
                             data_fingerprint(training.examples), data_fingerprint(validation.examples),
                             loop.learning_rate.steps};
  if (checkpoint) check_same_run(describe_run(options, identity, {}), *checkpoint);
  plan_memory();
  run_state = describe_run(options, identity, plan);
}

void FineTuning::load_base() {
  // An unknown architecture is refused before its weights are downloaded.
  base = hub::resolve_model(options.model, hub::ModelFiles::kWithoutWeights);
  if (formats::holds_adapter(base.path) && !fs::exists(base.path / "config.json")) {
    throw InputError("--model {}: is an adapter; give its base as --model, and it as --init-adapter", options.model);
  }
  if (model::read_config(base.path).prequantized && options.full())
    throw InputError("--method full: {} is stored in NF4, which can't train; take the original model", options.model);
  options.model = base.pinned();
  base = hub::resolve_model(options.model);
  decoder = model::load_decoder(base.path);
  base_vocabulary = decoder.config.vocabulary;
  options.resolve_dropout(decoder.config.dropout);
  if (options.full()) decoder.config.mixture.balances = decoder.config.mixture.balancing_weight > 0;
}

// Returns --init-adapter's folder, if there is one.
fs::path FineTuning::put_on_adapter() {
  AdapterOptions& given = options.adapter;
  std::optional<formats::PeftAdapter> start;
  hub::ModelFolder folder;
  if (!given.init_adapter.empty()) {
    folder = hub::resolve_model(given.init_adapter);
    start = formats::read_peft_adapter(folder.path);
    given.init_adapter = folder.pinned();
    start_checksum = file_checksum(start->place);
  }
  std::string& method = options.method;
  if (method.empty())
    method = std::string(start && was_trained_on_nf4(folder.path) ? "q" : "") + (start && start->config.dora ? "dora" : "lora");
  if (decoder.config.prequantized && !options.quantized()) method = "q" + method;

  lora = given.resolve(method.ends_with("dora"), start ? &start->config : nullptr);
  lora = start ? model::continue_adapter(decoder, *start, lora.dropout)
               : model::start_adapter(decoder, lora, derive(options.seed, "adapter"), given.blocks());
  for (const model::Projection* each : decoder.projections()) {
    if (options.quantized() && decoder.overlaid.contains(each->name + ".weight"))
      throw InputError("modules_to_save names {}, which --method {} keeps in NF4", each->name, method);
  }
  return folder.path;
}

void FineTuning::add_tokens() {
  if (!options.text.changes_tokens() && !options.embedding_multiple) return;
  model::NewTokens tokens{.first_new = decoder.config.vocabulary, .vocabulary = decoder.config.vocabulary};
  if (text.format) {
    const text::Tokenizer& tokenizer = text.format->tokenizer;
    tokens.first_new = text.first_new_token;
    tokens.vocabulary = std::max<int64_t>(tokens.vocabulary, tokenizer.size());
    for (int64_t id = tokens.first_new; id < tokenizer.size(); ++id) tokens.ids.push_back(id);
    for (const std::string& token : options.text.add_tokens) {
      if (const auto id = tokenizer.find(token)) tokens.ids.push_back(*id);
    }
  }
  tokens.vocabulary = kernels::round_up(tokens.vocabulary, options.embedding_multiple.value_or(1));
  if (!tokens.ids.empty() || tokens.vocabulary > decoder.config.vocabulary)
    model::add_tokens(decoder, tokens, options.full() ? nullptr : &lora);
}

formats::PeftAdapter FineTuning::adapter() {
  return {lora, base.name, base.revision, decoder.config.transposed_weights, model::adapter_tensors(decoder), "the adapter"};
}

void FineTuning::check_export() {
  if (options.export_target.empty()) return;
  const formats::PeftAdapter planned = adapter();
  check_train_export(options.export_target,
                     {decoder, options.full() ? nullptr : &planned, base.path, text.folder, text.stops, options.quantized()},
                     options.output);
}

void FineTuning::warn_of_untrained_tokens() const {
  constexpr size_t kMostNamed = 8;
  if (options.full()) return;
  std::vector<bool> used(decoder.config.vocabulary);
  std::vector<int64_t> ids;
  for (const data::Example& example : training.examples) {
    for (const int32_t id : example.ids) {
      if (!used[id]) ids.push_back(id);
      used[id] = true;
    }
  }
  const std::vector<int64_t> untrained = model::untrained_tokens(decoder, ids);
  if (untrained.empty()) return;
  std::vector<std::string> names;
  for (const int64_t id : std::span(untrained).first(std::min(untrained.size(), kMostNamed))) {
    const std::string token = text.format ? text.format->tokenizer.decode({static_cast<int32_t>(id)}) : "";
    names.push_back(token.empty() ? fmt::format("id {}", id) : fmt::format("{:?}", token));
  }
  log::warn("the data uses {} token(s) whose rows look untrained and are frozen: {}{}. Train them with --add-tokens",
            untrained.size(), fmt::join(names, ", "), untrained.size() > kMostNamed ? " ..." : "");
}

void FineTuning::load_data() {
  const auto load = [&](std::vector<std::string>& sources, data::Split split) {
    data::Dataset dataset = options.input.load(sources, split, decoder.config, text.format, options.compute.thread_count());
    make_absolute(sources);
    return dataset;
  };
  training = load(options.input.data, data::Split::kTrain);
  if (!options.eval_data.empty()) validation = load(options.eval_data, data::Split::kValidation);
  if (options.eval_split.value_or(0) > 0)
    validation = hold_out(training, *options.eval_split, derive(options.seed, "split"));
}

void FineTuning::plan_memory() {
  int64_t tokens = 0;
  std::vector<model::Row> rows;
  for (const data::Example& example : training.examples) {
    tokens += example.size();
    rows.push_back({&example});
  }
  malloc_trim(0);  // The tokenizer and the readers' buffers are gone by now.
  const train::Workload workload{
      .full = options.full(),
      .quantized = options.quantized(),
      .keeps_best = loop.patience > 0,
      .reference_kernels = options.compute.kernels == "reference",
      .threads = options.compute.thread_count(),
      .longest_row = longest_row(training),
      .longest_validation_row = longest_row(validation),
      .shared_prefix = options.batch_size > 2 && decoder.packing(0, /*training=*/true).shares_prefix ? model::common_prefix(rows) : 0,
      .step_tokens = tokens / sampler().steps_per_epoch(),
      .process_bytes = resident_memory()};
  if (budget_bytes == 0) budget_bytes = usable_memory();
  plan = train::plan_memory(decoder, workload, budget_bytes, inherited_plan(options, checkpoint));
}

train::EpochSampler FineTuning::sampler() const {
  return {std::ssize(training.examples), options.batch_size, !options.no_shuffle, derive(options.seed, "order")};
}

}  // namespace graft::cli
