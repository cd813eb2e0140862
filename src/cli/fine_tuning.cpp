#include "cli/fine_tuning.h"

#include <malloc.h>

#include "base/checksum.h"
#include "base/system.h"
#include "cli/resuming.h"
#include "cli/run_folder.h"
#include "model/adapter.h"
#include "model/loading.h"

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

  load_data(load_model());
  loop = options.resolve_loop(sampler().steps_per_epoch());
  const RunIdentity identity{fmt::format("{:016x}", model::fingerprint(decoder, base.path)), start_checksum,
                             data_fingerprint(training.examples), data_fingerprint(validation.examples),
                             loop.learning_rate.steps};
  if (checkpoint) check_same_run(describe_run(options, identity, {}), *checkpoint);
  plan_memory();
  run_state = describe_run(options, identity, plan);
}

std::optional<data::TextFormat> FineTuning::load_model() {
  std::optional<formats::PeftAdapter> start;
  hub::ModelFolder start_folder;
  if (!options.init_adapter.empty()) {
    start_folder = hub::resolve_model(options.init_adapter);
    start = formats::read_peft_adapter(start_folder.path);
    options.init_adapter = start_folder.pinned();
    start_checksum = file_checksum(start->place);
  }
  lora = options.resolve_adapter(start ? &start->config : nullptr, start && was_trained_on_nf4(start_folder.path));

  // An unknown architecture is refused before its weights are downloaded.
  base = hub::resolve_model(options.model, hub::ModelFiles::kWithoutWeights);
  if (formats::holds_adapter(base.path) && !fs::exists(base.path / "config.json")) {
    throw InputError("--model {}: is an adapter; give its base as --model, and it as --init-adapter", options.model);
  }
  model::read_config(base.path);
  options.model = base.pinned();
  base = hub::resolve_model(options.model);
  decoder = model::load_decoder(base.path);
  options.resolve_dropout(decoder.config.dropout);

  if (start) {
    start->config = lora;
    model::load_adapter(decoder, std::move(*start));
  } else if (!options.full()) {
    model::start_adapter(decoder, lora, derive(options.seed, "adapter"));
  }
  lora.targets = model::adapter_targets(decoder);
  ModelText text = load_model_text(base.path, start_folder.path);
  text_folder = text.folder;
  stops = text.stops;
  return std::move(text.format);
}

void FineTuning::load_data(const std::optional<data::TextFormat>& format) {
  const auto load = [&](std::vector<std::string>& sources, data::Split split) {
    data::Dataset dataset = options.input.load(sources, split, decoder.config, format, options.compute.thread_count());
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
      .shared_prefix = options.batch_size > 2 && !decoder.has_dropout() ? model::common_prefix(rows) : 0,
      .step_tokens = tokens / sampler().steps_per_epoch(),
      .process_bytes = resident_memory()};
  if (budget_bytes == 0) budget_bytes = usable_memory();
  plan = train::plan_memory(decoder, workload, budget_bytes, inherited_plan(options, checkpoint));
}

train::EpochSampler FineTuning::sampler() const {
  return {std::ssize(training.examples), options.batch_size, !options.no_shuffle, derive(options.seed, "order")};
}

}  // namespace graft::cli
