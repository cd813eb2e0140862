#include "workflows/evaluate/own_rows.h"

#include <set>

#include "base/random.h"
#include "base/system.h"
#include "data/names.h"
#include "train/checkpoints.h"
#include "workflows/fine_tune/spec.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/run_settings.h"

namespace graft::workflows {
namespace {

FineTuneSpec settings_of(const fs::path& run) {
  FineTuneSpec spec;
  Options options = spec.recorded_options();
  // pretrain writes a run.yaml too, in which some other keys have other meanings.
  std::erase_if(options, [](const Option& option) { return option.name == "schedule" || option.name == "precision"; });
  read_run_settings(run, options);
  spec.data.kind = spec.objective.row_kind();
  return spec;
}

// Returns what the newest checkpoint says of the run (see identify_run), or an empty object if there is none. `run` may
// itself be a checkpoint.
Json identity_of_run(const fs::path& run) {
  const train::Checkpoints checkpoints(run, 1);
  const std::vector<int64_t> steps = checkpoints.steps();
  const fs::path file = (steps.empty() ? run : checkpoints.folder_of(steps.front())) / "checkpoint.json";
  return fs::exists(file) ? read_json(file).value(Json::json_pointer("/state/run"), Json::object()) : Json::object();
}

// Rows that Python gave are kept in the run's folder, which may have moved since.
void follow_kept_rows(std::vector<std::string>& sources, const fs::path& run) {
  for (std::string& source : sources) {
    const fs::path path = source, kept = run / "rows" / path.filename();
    if (path.parent_path().filename() == "rows" && fs::is_regular_file(kept)) source = kept.string();
  }
}

data::Dataset with_its_cut_rows(data::Dataset part, const data::Stored<std::string>& all_cut) {
  std::set<std::string> places;
  for (std::string place : part.places()) places.insert(std::move(place));
  std::vector<bool> marks;
  for (const std::string& place : all_cut) marks.push_back(places.contains(place));
  part.cut = all_cut.where(marks, true);
  return part;
}

}  // namespace

std::string date_of_run(const fs::path& run) { return identity_of_run(run).value("date", ""); }

data::RowKind row_kind_of(const fs::path& run) { return settings_of(run).data.kind; }

bool has_validation_rows(const fs::path& run) {
  const FineTuneSpec spec = settings_of(run);
  return !spec.eval_data.empty() || spec.eval_split.value_or(0) > 0;
}

data::Dataset own_rows(const TunedModel& tuned, data::Split split, int threads) {
  const fs::path& run = tuned.run_folder();
  const Json fingerprints = identity_of_run(run).value("fingerprints", Json());
  if (!fingerprints.is_object()) throw InputError("{}: has no checkpoint to say which rows were its own", run.string());
  FineTuneSpec spec = settings_of(run);
  const bool is_validation = split == data::Split::kValidation;
  const bool has_own_files = is_validation && !spec.eval_data.empty();
  std::vector<std::string>& sources = has_own_files ? spec.eval_data : spec.data.sources;
  follow_kept_rows(sources, run);
  if (std::ranges::any_of(sources, is_stream)) throw InputError("{}: its rows came from a pipe", run.string());
  data::Dataset rows = spec.data.load(sources, has_own_files ? split : data::Split::kTrain, tuned.decoder.config,
                                      tuned.vocabulary(), tuned.format, threads);
  if (!has_own_files && spec.eval_split.value_or(0) > 0) {
    data::Dataset held_out = hold_out(rows, *spec.eval_split, derive(spec.seed, "split"));
    if (is_validation) rows = with_its_cut_rows(std::move(held_out), rows.cut);
  }
  const DataSurvey found = survey(rows, tuned.vocabulary());
  if (found.prompts > 0)
    throw InputError("{}: its rows are prompts, and metrics.jsonl has what they scored", run.string());
  if (found.fingerprint != fingerprints.value(is_validation ? "validation data" : "training data", ""))
    throw InputError("{}: no longer gives the rows that {} had", sources.at(0), run.string());
  return rows;
}

bool trained_on_prompts_too(const fs::path& run) { return settings_of(run).data.train_on == "all"; }

bool is_tuned_model(const fs::path& run) {
  return fs::exists(run / "config.json") ? settings_of(run).full() : formats::holds_adapter(run);
}

void check_base_is_at_hand(const fs::path& run) {
  const std::string name = settings_of(run).model;
  if (name.empty()) throw InputError("{}: has no run.yaml that names its base", run.string());
  uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(find_model(name, hub::ModelFiles::kWithoutWeights).path)) {
    if (data::is_one_of(entry.path().extension().string(), {".safetensors", ".bin", ".gguf"}))
      bytes += entry.file_size();
  }
  if (bytes == 0) throw InputError("{} is not on this machine; `graft fetch` downloads it", name);
  if (std::cmp_greater(bytes, usable_memory() / 4 * 3)) throw InputError("{} would take most of the memory", name);
}

void with_base_model(TunedModel& tuned, const ops::Backend& backend,
                     const std::function<void(const model::Decoder&)>& use) {
  const auto use_if_whole = [&, needed = tuned.vocabulary()](const model::Decoder& base) {
    if (base.config.vocabulary < needed) throw InputError("it lacks the run's new tokens");
    use(base);
  };
  if (tuned.peft) return use_if_whole(tuned.decoder);
  check_base_is_at_hand(tuned.run_folder());
  const ModelSpec spec{.model = settings_of(tuned.run_folder()).model};
  tuned.decoder = {};
  use_if_whole(TunedModel(spec, backend, {.read_once = false}).decoder);
}

}  // namespace graft::workflows
