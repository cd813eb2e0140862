#include "workflows/predict.h"

#include <fcntl.h>

#include <set>
#include <sstream>

#include "base/checksum.h"
#include "base/log.h"
#include "base/plural.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/spelling.h"
#include "data/prompts.h"
#include "data/row_writer.h"
#include "data/shapes/fields.h"
#include "infer/generator.h"
#include "text/detokenizer.h"

namespace graft::workflows {
namespace {

constexpr const char* kPredictionColumn = "prediction";

struct Prediction {
  std::string text;
  bool stopped = false;
};

using Predictions = std::map<size_t, Prediction>;  // By the row's index.

// A file beside the output, to which each reply is added as it finishes, so that not even SIGKILL loses one. Its first
// line identifies the work, and each other line is [row, text, stopped].
class Journal {
 public:
  Journal(const fs::path& output, const std::string& identity)
      : path_(output.parent_path() / fmt::format(".{}.unfinished", output.filename().string())),
        file_(path_, O_WRONLY | O_CREAT | O_APPEND) {
    if (!file_.try_lock()) throw InputError("{}: another command is writing it", spell("output", output.string()));
    std::istringstream lines(read_file(path_));
    std::string line;
    if (!std::getline(lines, line) || line != identity) {
      fs::resize_file(path_, 0);
      file_.write(identity + "\n");
      return;
    }
    while (std::getline(lines, line)) {
      const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);  // A line may be half written.
      if (entry.is_array() && entry.size() == 3) earlier_[entry[0].get<size_t>()] = {entry[1], entry[2]};
    }
    file_.write("\n");
  }

  const Predictions& earlier() const { return earlier_; }
  void add(size_t row, const Prediction& prediction) {
    file_.write(data::json_line({row, prediction.text, prediction.stopped}));
  }
  void remove() const { fs::remove(path_); }

 private:
  fs::path path_;
  File file_;
  Predictions earlier_;
};

// Hashes all that decides the replies. The model's files count by their sizes and times, which is quick at any size.
std::string identity_of(const GenerateSpec& spec, const TunedModel& tuned, const data::Prompts& prompts) {
  std::set<std::string> files;
  for (const fs::path& folder : {tuned.base_folder, tuned.adapter_folder}) {
    for (const auto& entry : folder.empty() ? fs::directory_iterator() : fs::directory_iterator(folder)) {
      if (!data::is_one_of(entry.path().extension().string(), {".safetensors", ".bin", ".gguf", ".json"})) continue;
      files.insert(fmt::format("{} {} {}", fs::absolute(entry.path()).string(), entry.file_size(),
                               entry.last_write_time().time_since_epoch().count()));
    }
  }
  const Json settings = {spec.max_tokens, spec.temperature, spec.seed, spec.compute.precision,
                         tuned.nf4,       tuned.stops,      files};
  uint64_t hash = checksum(data::json_line(settings));
  if (const ConstraintSpec& constraint = spec.constraint; !constraint.given().empty()) {
    const Json schema = constraint.json_schema.empty() ? Json() : read_json(constraint.json_schema);
    hash = checksum(data::json_line({schema, constraint.regex.value_or(""), constraint.choices}), hash);
  }
  for (const std::vector<int32_t>& ids : prompts.ids) hash = data::checksum_of({.ids = ids}, hash);
  return fmt::format("{:016x}", hash);
}

void answer_rows(const GenerateSpec& spec, const TunedModel& tuned, const ops::Backend& backend,
                 const data::Prompts& prompts, const StopSignal& stop_signal, Journal* journal, Predictions& done) {
  const ReplyMasks masks(spec.constraint, tuned.text(), spec.raw);
  std::vector<size_t> rows;
  std::vector<infer::Request> requests;
  for (size_t row = 0; row < prompts.ids.size(); ++row) {
    if (done.contains(row)) continue;
    rows.push_back(row);
    requests.push_back({.prompt = prompts.ids[row],
                        .max_tokens = spec.max_tokens,
                        .stop_tokens = tuned.stops,
                        .sampling = {.temperature = spec.temperature, .seed = derive(spec.seed, row)},
                        .constraint = masks.after(prompts.ids[row])});
  }
  const parallel::Group one_rank;
  infer::Model model(tuned.decoder, tuned.adapter, backend, one_rank);
  Progress progress("generate", std::ssize(prompts.ids), Progress::Unit::kItems, std::ssize(done));
  const text::Detokenizer fresh(tuned.text().tokenizer);
  const auto on_reply = [&](size_t index, const infer::Reply& reply) {
    text::Detokenizer detokenizer = fresh;
    Prediction& made = done[rows[index]] = {.stopped = reply.stopped};
    for (const int32_t id : reply.tokens) made.text += detokenizer.add(id);
    made.text += detokenizer.finish();
    if (journal != nullptr) journal->add(rows[index], made);
    progress.update(std::ssize(done));
  };
  infer::generate(model, std::move(requests), cache_budget(backend),
                  {.on_reply = on_reply, .should_stop = [&] { return stop_signal() != 0; }});
}

}  // namespace

Outcome predict(GenerateSpec spec, const ListenForStop& listen_for_stop) {
  spec.check();
  const auto backend = spec.compute.start(Work::kEvaluation);
  const TunedModel tuned(spec.model, *backend, {.read_once = false});
  spec.data.remember(tuned.run_folder());
  const data::Prompts prompts = data::read_prompts(
      spec.data.sources, tuned.text(),
      spec.data.dataset_options(data::Split::kValidation, tuned.decoder.config, tuned.vocabulary(), 1), spec.raw);
  if (std::ranges::any_of(prompts.rows, [](const Json& row) { return row.contains(kPredictionColumn); }))
    throw InputError("{}: already has a column {:?}; rename it", spec.data.sources[0], kPredictionColumn);

  std::optional<Journal> journal;
  if (!spec.output.empty()) {
    data::check_rows_file(spec.output, prompts.files);
    journal.emplace(spec.output, identity_of(spec, tuned, prompts));
  }
  Predictions done = journal ? journal->earlier() : Predictions();
  if (!done.empty()) log::info("continuing after the {} that an earlier start answered", counted(done.size(), "row"));
  const StopSignal stop_signal = listen_for_stop();
  answer_rows(spec, tuned, *backend, prompts, stop_signal, journal ? &*journal : nullptr, done);

  std::vector<Json> rows;
  Json texts = Json::array();
  int64_t cut = 0;
  for (const auto& [row, prediction] : done) {
    rows.emplace_back(prompts.rows.at(row))[kPredictionColumn] = prediction.text;
    texts.push_back(prediction.text);
    cut += prediction.stopped ? 0 : 1;
  }
  if (cut > 0)
    log::warn("{} ended at the limit, and not by the model's choice; raise {}", counted(cut, "answer"),
              spell("max-tokens"));
  Outcome outcome{{.json = {{"rows", rows.size()}, {"cut_rows", cut}, {"output", spec.output}, {"predictions", texts}}},
                  rows.size() < prompts.rows.size() ? stop_signal() : 0};
  if (!journal) {
    for (Json& row : rows) outcome.report.text += data::json_line(std::move(row));
    return outcome;
  }
  if (!rows.empty()) data::write_rows(spec.output, rows);
  outcome.report.text = fmt::format("Saved {} in {}.", counted(rows.size(), "row"), spec.output);
  if (outcome.stop_signal == 0) {
    journal->remove();
  } else {
    log::info("stopped after {} of {}, which are in {}; the same command continues", rows.size(),
              counted(prompts.rows.size(), "row"), spec.output);
  }
  return outcome;
}

}  // namespace graft::workflows
