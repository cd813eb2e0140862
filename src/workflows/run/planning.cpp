#include "workflows/run/planning.h"

#include "base/spelling.h"
#include "export/published_files.h"
#include "model/weights/loading.h"
#include "model/weights/sharding.h"
#include "text/text_files.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/run/folder.h"

namespace graft::workflows {
namespace {

// Returns the shortest decimal that rounds to this float: 0.1, not 0.10000000149.
double as_written(float value) { return std::stod(fmt::format("{}", value)); }

void resolve_dropout(RunSpec& spec, model::DropoutRates& rates) {
  if (!spec.hidden_dropout) spec.recorded_instead["hidden-dropout"] = nullptr;
  if (!spec.attention_dropout) spec.recorded_instead["attention-dropout"] = nullptr;
  if (spec.hidden_dropout) rates.embedding = rates.hidden = static_cast<float>(*spec.hidden_dropout);
  if (spec.attention_dropout) rates.attention = static_cast<float>(*spec.attention_dropout);
  // One option sets both of these rates, so it can record them only if they are equal.
  if (rates.embedding == rates.hidden) spec.hidden_dropout = as_written(rates.hidden);
  spec.attention_dropout = as_written(rates.attention);
}

}  // namespace

Start find_start(const RunSpec& spec, const fs::path& load) {
  Start start;
  if (!spec.output.empty()) {
    // A folder that is in use is refused now, and not only after the data has been read.
    if (!spec.dry_run) check_not_in_use(spec.output);
    check_no_foreign_run(spec.output);
    const train::Checkpoints checkpoints(spec.output, spec.keep);
    start.checkpoints_seen = checkpoints.steps();
    if (spec.resume) start.checkpoint = checkpoints.newest();
    start.continues_output = start.checkpoint.has_value();
    if (!spec.state_only || spec.resume)
      check_output(spec.output, spec.resume, !start.checkpoints_seen.empty(), start.continues_output);
  }
  if (!start.checkpoint && !load.empty()) {
    start.checkpoint = train::Checkpoints(load, 1).newest();
    if (!start.checkpoint) {
      throw InputError("{}: has no whole checkpoint-N folder. Name a run; or to start from a model's weights, use {}",
                       spell("load", load.string()), spell("model"));
    }
  }
  return start;
}

hub::ModelFolder find_base_model(const std::string& name) {
  if (std::error_code unreadable; fs::path(name).is_absolute() && !fs::exists(name, unreadable) && !unreadable)
    throw InputError("{}: no such folder. If the model has moved, give its new place as {}", name, spell("model"));
  return find_model(name, hub::ModelFiles::kWithoutWeights);
}

void configure_for_training(model::Decoder& decoder, RunSpec& spec, parallel::Groups groups, bool trains_whole) {
  model::Config& config = decoder.config;
  if (trains_whole) config.mixture.balances = config.mixture.balancing_weight > 0;
  model::check_layout(decoder, groups.tensor.size(), groups.all.size());
  resolve_dropout(spec, config.dropout);
}

Files read_tokenizer_and_config(const ModelToTrain& model, const fs::path& model_folder, const ModelText& text) {
  const TemporaryFolder staged;
  text::copy_text_files(text.folder, staged.path());
  write_generation_config(model_folder, text.stops, staged.path());
  if (!model.peft) {
    model::save_config(model.decoder, staged.path());
    exporting::copy_processor_files(model_folder, staged.path());
  }
  return read_files(staged.path());
}

train::TrainerSettings trainer_settings_of(const RunSpec& spec) {
  train::TrainerSettings settings{.shards_optimizer = spec.use_distributed_optimizer};
  if (spec.tensor_parallel_size > 1) {  // Otherwise there is no all-reduce to overlap with.
    const bool hybrid = spec.overlap == "hybrid";
    settings.overlap = {hybrid || spec.overlap == "batch", hybrid || spec.overlap == "weight"};
  }
  return settings;
}

}  // namespace graft::workflows
