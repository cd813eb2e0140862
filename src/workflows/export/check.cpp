#include "workflows/export/check.h"

#include "base/log.h"
#include "base/plural.h"
#include "base/random.h"
#include "base/spelling.h"
#include "hub/hub.h"
#include "train/sampler.h"
#include "workflows/evaluate/own_rows.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/run_settings.h"

namespace graft::workflows {
namespace {

// These bound the cost of the check, whatever the size of the data.
constexpr int64_t kSampleTokens = 2048;
constexpr int64_t kLongestLoneRow = 8192;  // If no row fits in the sample, the shortest is taken, up to this length.
constexpr size_t kRowsConsidered = 256;

constexpr const char* kQuestion = "A gardener grafts 15 shoots, and 12 of them bear fruit. Why did the others fail?";

std::vector<data::Example> sample_of(const data::Dataset& dataset) {
  std::vector<int64_t> order = train::permutation(std::ssize(dataset.examples), derive(0, "export"));
  order.resize(std::min(order.size(), kRowsConsidered));
  std::vector<data::Example> sample;
  std::optional<data::Example> shortest;
  int64_t room = kSampleTokens;
  for (const int64_t index : order) {
    data::Example row = dataset.examples[index];
    if (row.size() <= room) {
      room -= row.size();
      sample.push_back(std::move(row));
    } else if (row.size() <= (shortest ? shortest->size() : kLongestLoneRow)) {
      shortest = std::move(row);
    }
  }
  if (sample.empty() && shortest) sample.push_back(*std::move(shortest));
  return sample;
}

// Keeps the options that were given, and takes the run's own values for all the others.
DataSpec with_run_settings(DataSpec given, const fs::path& run) {
  DataSpec defaults;
  Options given_table;
  Options default_table;
  given.declare(given_table);
  defaults.declare(default_table);
  Options left_open;
  for (size_t i = 0; i < given_table.size(); ++i) {
    if (given_table[i].value() == default_table[i].value()) left_open.push_back(given_table[i]);
  }
  read_run_settings(run, left_open);
  return given;
}

// Returns a question in the model's chat format, or arbitrary ids if it has no tokenizer.
std::vector<int32_t> prompt_for(const TunedModel& tuned) {
  constexpr size_t kArbitraryIds = 8;
  const int64_t vocabulary = tuned.decoder.config.vocabulary;
  std::vector<int32_t> ids;
  if (tuned.format) {
    text::Chat chat;
    chat.messages.push_back({{"role", "user"}, {"content", kQuestion}});
    try {
      ids = data::encode_prompt(*tuned.format, chat);
    } catch (const InputError&) {  // Some templates refuse a chat that has only a question.
      ids = tuned.format->tokenizer.encode(kQuestion, text::Tokenizer::Specials::kAutomatic).ids;
    }
  }
  std::erase_if(ids, [&](int32_t id) { return id >= vocabulary; });
  while (ids.size() < kArbitraryIds) ids.push_back(static_cast<int32_t>(mix64(ids.size()) % vocabulary));
  return ids;
}

Json or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

void report_losses(const exporting::Losses& losses, Report& report) {
  std::optional<double> kept;
  if (losses.gain()) kept = (*losses.base - losses.exported) / *losses.gain();
  report.json["loss"] = {{"rows", losses.rows},          {"trained_tokens", losses.trained_tokens},
                         {"base", or_null(losses.base)}, {"run", losses.run},
                         {"export", losses.exported},    {"kept_gain", or_null(kept)}};
  report.text +=
      fmt::format("\nLoss on {}: {}run {:.4f}, export {:.4f}.", counted(losses.rows, "row"),
                  losses.base ? fmt::format("base {:.4f}, ", *losses.base) : "", losses.run, losses.exported);
  if (kept) report.text += fmt::format(" The export keeps {:.1f}% of the adapter's gain.", 100 * *kept);
}

void report_drift(const exporting::Drift& drift, Report& report) {
  report.json["logit_drift"] = {{"max", drift.largest},           {"mean", drift.mean},
                                {"tokens", drift.tokens},         {"changed_tokens", drift.changed_tokens},
                                {"divergence", drift.divergence}, {"base_divergence", or_null(drift.base_divergence)}};
  report.text += fmt::format(
      "\nOn {} generated tokens, a logit moves by at most {:.2g}. The KL divergence from the run is {:.2g}{}.",
      drift.tokens, drift.largest, drift.divergence,
      drift.base_divergence ? fmt::format(", and the base's is {:.2g}", *drift.base_divergence) : "");
}

}  // namespace

std::vector<data::Example> rows_to_check(const ExportSpec& spec, const TunedModel& tuned) {
  const fs::path& run = tuned.run_folder();
  const auto load = [&](DataSpec& input, data::Split split) {
    const int64_t vocabulary = tuned.decoder.vocabulary_size(tuned.adapter);
    return sample_of(
        input.load(input.sources, split, tuned.decoder.config, vocabulary, tuned.format, spec.compute.thread_count()));
  };
  if (!spec.data.sources.empty()) {
    DataSpec input = with_run_settings(spec.data, run);
    return load(input, data::Split::kValidation);
  }
  // The settings of a downloaded run name somebody else's files.
  if (const hub::ModelFolder named = find_model(spec.run_name()); named.name != named.path) return {};
  try {
    // Only supervised training lowers the loss of its rows, so other runs are checked on generated text.
    if (row_kind_of(run) != data::RowKind::kAnswers) return {};
    DataSpec input = with_run_settings(spec.data, run);
    if (input.sources.empty() || std::ranges::any_of(input.sources, is_stream)) return {};
    return load(input, data::Split::kTrain);
  } catch (const Error& error) {
    log::info("the run's data can't be read, so the export is checked on generated text; {} gives it rows ({})",
              spell("data"), error.what());
    return {};
  }
}

Report check_export(const ExportSpec& spec, const TunedModel& tuned, const std::vector<data::Example>& rows,
                    const exporting::Comparison& comparison) {
  Report report{.json = Json::object()};
  std::optional<bool> keeps_gain;
  if (!rows.empty()) {
    const exporting::Losses losses = comparison.losses(rows);
    report_losses(losses, report);
    if (losses.gain()) keeps_gain = losses.keeps_gain();
  }
  if (!keeps_gain || spec.to == "merged") {  // A merged model's report always includes the drift of the logits.
    const exporting::Drift drift = comparison.drift(prompt_for(tuned));
    report_drift(drift, report);
    if (!keeps_gain) keeps_gain = drift.keeps_gain();
  }
  if (*keeps_gain) return report;
  if (spec.dtype.empty()) {
    throw InputError(
        "{}: this export would lose part of what the adapter learned, so nothing was written.{}\n"
        "`graft export --dtype fp32` rounds nothing away; any other {} accepts its loss",
        spec.run_name(), report.text, spell("dtype"));
  }
  report.text += fmt::format("\nIn {} the export loses part of what the adapter learned.", spec.dtype);
  return report;
}

}  // namespace graft::workflows
