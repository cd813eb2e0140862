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
  const data::RowKind runs_kind = row_kind_of(tuned.run_folder());
  if (spec.data.sources.empty()) {
    try {
      spec.data.kind = runs_kind;
      return own_rows(tuned, data::Split::kValidation, threads);
    } catch (const InputError& error) {
      throw InputError("the run's validation rows can't be used, so give {}: {}", spell("data"), error.what());
    }
  }
  spec.data.remember(tuned.run_folder());
  // Only a whole answer can be compared, so when generating, the length limit truncates rows only for the loss.
  if (spec.generate && spec.data.max_length)
    spec.data.max_length = std::max(*spec.data.max_length, tuned.decoder.config.max_positions);
  const auto load_as = [&](data::RowKind kind) {
    spec.data.kind = data::is_preference(kind) ? kind : data::RowKind::kAnswers;
    return spec.data.load(spec.data.sources, data::Split::kValidation, tuned.decoder.config, tuned.vocabulary(),
                          tuned.format, threads);
  };
  try {
    return load_as(spec.objective.row_kind());
  } catch (const InputError&) {
    if (!spec.objective.name.empty() || !data::is_preference(runs_kind)) throw;
    return load_as(runs_kind);  // A run that learned from preferences can be scored on more of them.
  }
}

// Adds how often the model prefers a pair's chosen answer. By likelihood, that is the answer whose tokens have the
// higher mean log-probability. By reward, as DPO counts it, it is the one whose probability has gained more over the
// base's.
void add_preferences(const std::array<Scores, 2>& tuned, const std::optional<std::array<Scores, 2>>& base,
                     Findings& findings) {
  const auto share = [&](const char* column, const auto& prefers_chosen) {
    double count = 0;
    for (size_t row = 0; row < findings.rows.size(); ++row) {
      findings.rows[row][column] = prefers_chosen(row);
      count += prefers_chosen(row) ? 1 : 0;
    }
    return (findings.report.json[column] = count / static_cast<double>(findings.rows.size())).template get<double>();
  };
  const auto by_likelihood = [](const std::array<Scores, 2>& sides) {
    return [&sides](size_t row) { return sides[0].rows[row].loss() < sides[1].rows[row].loss(); };
  };
  std::string text = fmt::format("The chosen answer is the likelier in {:.1f}% of the pairs",
                                 100 * share("chosen_is_likelier", by_likelihood(tuned)));
  if (base) {
    const auto gain = [&](size_t side, size_t row) {
      return (*base)[side].rows[row].summed_loss - tuned[side].rows[row].summed_loss;
    };
    text += fmt::format(" (base {:.1f}%)", 100 * share("base_chosen_is_likelier", by_likelihood(*base)));
    text += fmt::format(", and has gained more over the base in {:.1f}%",
                        100 * share("chosen_gained_more", [&](size_t row) { return gain(0, row) > gain(1, row); }));
  }
  findings.report.text =
      fmt::format("{}. The figures below are the chosen answers'.\n\n{}", text, findings.report.text);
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
  objective.declare_name(all);
  all.back().help = "Read the rows as this objective does, to score preferences (default: sft, or else the run's)";
  // clang-format off
  all.insert(all.end(), {
      {.name = "generate", .target = &generate, .help = "Also generate each row's last answer, and report exact match"},
      {.name = "output", .target = &output,
       .help = "A .jsonl or .csv file for each row's loss and, if answers are generated, its prediction and verdict",
       .placeholder = "FILE"},
      {.name = "worst", .target = &worst, .help = "How many of the worst rows to show", .placeholder = "N"},
      {.name = "no-base", .target = &no_base, .help = "Don't score the base model too, which takes as long again"}});
  // clang-format on
  constraint.declare(all);
  compute.declare(all);
  return all;
}

Report evaluate(EvaluateSpec spec) {
  if (spec.generate && spec.data.train_on == "all")
    throw InputError("{} needs answers to compare with; leave out {}", spell("generate"), spell("train-on", "all"));
  if (!spec.generate && !spec.constraint.given().empty())
    throw InputError("{} needs {}", spec.constraint.given(), spell("generate"));
  if (spec.data.sources.empty()) prepare_for_own_rows(spec);

  const auto backend = spec.compute.start(Work::kEvaluation);
  TunedModel tuned(spec.model, *backend, {.read_once = false});
  const data::TextFormat* format = spec.generate ? &tuned.text() : nullptr;
  const int64_t loss_length = spec.data.max_length.value_or(INT32_MAX);
  const data::Dataset rows = rows_to_score(spec, tuned);
  const data::Dataset dataset = data::is_preference(spec.data.kind) ? rows.side(data::kChosen) : rows;
  if (dataset.examples.empty()) throw InputError("{}: has no good answer to score", rows.files.at(0).string());
  const data::Dataset rejected = data::is_pair(spec.data.kind) ? rows.side(data::kRejected) : data::Dataset();
  if (!spec.output.empty()) data::check_rows_file(spec.output, dataset.files);
  log::info("{}; {}", data::summarize(dataset), backend->description());

  const Scoring score{dataset, format, tuned.stops, loss_length,
                      format != nullptr ? ReplyMasks(spec.constraint, *format, /*raw=*/false) : ReplyMasks()};
  const auto score_sides = [&](const model::Decoder& decoder, const model::Adapter& adapter, const std::string& label) {
    std::array<Scores, 2> sides = {score(decoder, adapter, *backend, label)};
    if (!rejected.examples.empty())
      sides[1] = Scoring{rejected, nullptr, {}, loss_length}(decoder, adapter, *backend, label + "rejected: ");
    return sides;
  };
  const std::array<Scores, 2> scores = score_sides(tuned.decoder, tuned.adapter, "");
  std::optional<std::array<Scores, 2>> base;
  try {
    if (!spec.no_base && (tuned.peft || is_tuned_model(tuned.run_folder())))
      with_base_model(tuned, *backend, [&](const model::Decoder& decoder) {
        base = score_sides(decoder, model::no_adapter(), "base: ");
      });
  } catch (const Error& error) {
    log::info("the base model isn't scored: {}", error.what());
  }
  Findings findings =
      describe_scores(dataset, tuned.format, scores[0], base ? std::optional((*base)[0]) : std::nullopt, spec.worst);
  if (!rejected.examples.empty()) add_preferences(scores, base, findings);
  if (!spec.output.empty()) {
    data::write_rows(spec.output, findings.rows);
    findings.report.json["output"] = spec.output;
    findings.report.text += fmt::format("\n\nEvery row is in {}.", spec.output);
  }
  return findings.report;
}

}  // namespace graft::workflows
