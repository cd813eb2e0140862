#include "workflows/evaluate/evaluate.h"

#include "base/log.h"
#include "base/spelling.h"
#include "data/report.h"
#include "data/row_writer.h"
#include "workflows/evaluate/findings.h"
#include "workflows/evaluate/own_rows.h"

namespace graft::workflows {
namespace {

data::Dataset rows_to_score(EvaluateSpec& spec, const TunedModel& tuned) {
  const int threads = spec.compute.thread_count();
  if (spec.data.sources.empty()) {
    try {
      return own_rows(tuned, data::Split::kValidation, threads);
    } catch (const InputError& error) {
      throw InputError("the run's validation rows can't be used, so give {}: {}", spell("data"), error.what());
    }
  }
  spec.data.remember(tuned.run_folder());
  // Only a whole answer can be compared, so when generating, the length limit truncates rows only for the loss.
  if (spec.generate && spec.data.max_length)
    spec.data.max_length = std::max(*spec.data.max_length, tuned.decoder.config.max_positions);
  return spec.data.load(spec.data.sources, data::Split::kValidation, tuned.decoder.config, tuned.vocabulary(),
                        tuned.format, threads);
}

// The run's own rows are read as the run read them, so an option that would read them otherwise has no effect.
void prepare_for_own_rows(EvaluateSpec& spec) {
  const ModelFolders folders(spec.model.model, spec.model.adapter);
  if (!has_validation_rows(folders.run_folder())) {
    throw InputError("{} is required, since {} is not a run with validation rows", spell("data"),
                     spec.model.adapter.empty() ? spec.model.model : spec.model.adapter);
  }
  if (spec.generate && trained_on_prompts_too(folders.run_folder())) {
    throw InputError("{} needs answers to compare with, but the run had {}; give {}", spell("generate"),
                     spell("train-on", "all"), spell("data"));
  }
  spec.model.text.date = date_of_run(folders.run_folder());
  DataSpec untouched;
  Options given, defaults;
  spec.data.declare(given);
  untouched.declare(defaults);
  spec.model.text.declare_template(given);
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].name != "max-length" && given[i].value() != (i < defaults.size() ? defaults[i].value() : Json()))
      throw InputError("{} needs {}; without that, the rows are read as the run read them", spell(given[i].name),
                       spell("data"));
  }
}

}  // namespace

Options EvaluateSpec::options() {
  Options all;
  model.declare(all);
  data.declare(all, "What to score, in any form that training reads (default: the run's validation rows)");
  // clang-format off
  all.insert(all.end(), {
      {.name = "generate", .target = &generate, .help = "Also generate each row's last answer, and report exact match"},
      {.name = "output", .target = &output,
       .help = "A .jsonl or .csv file for each row's loss and, if answers are generated, its prediction and verdict",
       .placeholder = "FILE"},
      {.name = "worst", .target = &worst, .help = "How many of the worst rows to show", .placeholder = "N"},
      {.name = "no-base", .target = &no_base, .help = "Don't score the base model too, which takes as long again"}});
  // clang-format on
  compute.declare(all);
  return all;
}

Report evaluate(EvaluateSpec spec) {
  if (spec.generate && spec.data.train_on == "all")
    throw InputError("{} needs answers to compare with; leave out {}", spell("generate"), spell("train-on", "all"));
  if (spec.data.sources.empty()) prepare_for_own_rows(spec);

  const auto backend = spec.compute.start(Work::kEvaluation);
  TunedModel tuned(spec.model, *backend, {.read_once = false});
  const data::TextFormat* format = spec.generate ? &tuned.text() : nullptr;
  const int64_t loss_length = spec.data.max_length.value_or(INT32_MAX);
  const data::Dataset dataset = rows_to_score(spec, tuned);
  if (!spec.output.empty()) data::check_rows_file(spec.output, dataset.files);
  log::info("{}; {}", data::summarize(dataset), backend->description());

  const Scoring score{dataset, format, tuned.stops, loss_length};
  const Scores scores = score(tuned.decoder, tuned.adapter, *backend, "");
  std::optional<Scores> base;
  try {
    if (!spec.no_base && (tuned.peft || is_tuned_model(tuned.run_folder())))
      with_base_model(tuned, *backend, [&](const model::Decoder& decoder) {
        base = score(decoder, model::no_adapter(), *backend, "base: ");
      });
  } catch (const Error& error) {
    log::info("the base model isn't scored: {}", error.what());
  }
  Findings findings = describe_scores(dataset, tuned.format, scores, base, spec.worst);
  if (!spec.output.empty()) {
    data::write_rows(spec.output, findings.rows);
    findings.report.json["output"] = spec.output;
    findings.report.text += fmt::format("\n\nEvery row is in {}.", spec.output);
  }
  return findings.report;
}

}  // namespace graft::workflows
