#include "workflows/evaluate/findings.h"

#include <cmath>
#include <numeric>

#include "base/plural.h"
#include "workflows/evaluate/same_answer.h"

namespace graft::workflows {
namespace {

constexpr size_t kMostLabels = 12;
constexpr size_t kLongestLabel = 40;
constexpr size_t kLongestShownText = 200;
constexpr const char* kOtherLabel = "(other)";

// Escapes line breaks and whatever else could move a terminal's cursor.
std::string on_one_line(const std::string& text) {
  const std::string escaped = fmt::format("{:?}", text);
  std::string shown;
  for (size_t at = 1; at + 1 < escaped.size(); ++at) {
    if (escaped[at] == '\\' && (escaped[at + 1] == '"' || escaped[at + 1] == '\\')) ++at;
    shown += escaped[at];
  }
  const std::string start = fmt::format("{:.{}}", shown, kLongestShownText);
  return start.size() < shown.size() ? start + "..." : shown;
}

Report summary_of(const Scores& scores) {
  const RowScore total = scores.total();
  Report report{
      {{"loss", total.loss()}, {"perplexity", std::exp(total.loss())}, {"trained_tokens", total.trained_tokens}},
      fmt::format("loss {:.4f}, perplexity {:.2f}, over {}", total.loss(), std::exp(total.loss()),
                  counted(total.trained_tokens, "token"))};
  if (scores.answered() == 0) return report;
  report.json.update({{"exact_match", scores.share_right()}, {"scored_rows", scores.answered()}});
  report.text +=
      fmt::format("; exact match {:.1f}% of {}", 100 * scores.share_right(), counted(scores.answered(), "row"));
  if (const int64_t others = std::ssize(scores.rows) - scores.answered(); others > 0)
    report.text += fmt::format(" ({} more {} too long for the model)", others, others == 1 ? "is" : "are");
  return report;
}

void add_score(const RowScore& score, bool has_predictions, const std::string& prefix, Json& row) {
  row[prefix + "loss"] = score.trained_tokens > 0 ? Json(score.loss()) : Json();
  if (!has_predictions) return;
  row[prefix + "prediction"] = score.prediction ? Json(*score.prediction) : Json();
  row[prefix + "verdict"] = !score.prediction ? "too long" : score.is_right ? "right" : "wrong";
}

using Confusion = std::map<std::string, std::map<std::string, int64_t>>;  // By the answer, and then the prediction.

// Returns nothing unless the answers are a few short labels that mostly recur.
std::optional<Confusion> confusion_of(const std::vector<Json>& rows) {
  Confusion counts;
  std::vector<const Json*> answered;
  for (const Json& row : rows) {
    if (row["prediction"].is_null()) continue;
    answered.push_back(&row);
    const auto answer = row["answer"].get<std::string>();
    counts.try_emplace(answer);
    if (counts.size() > kMostLabels || answer.size() > kLongestLabel) return std::nullopt;
  }
  if (counts.size() < 2 || answered.size() < 2 * counts.size()) return std::nullopt;
  for (const Json* row : answered) {
    const auto answer = (*row)["answer"].get<std::string>();
    const auto label = std::ranges::find_if(
        counts, [&](const auto& each) { return is_same_answer((*row)["prediction"].get<std::string>(), each.first); });
    // A reply that began with its label but didn't stop there is wrong.
    const bool is_other = label == counts.end() || is_same_answer(label->first, answer);
    ++counts[answer][(*row)["verdict"] == "right" ? answer : is_other ? kOtherLabel : label->first];
  }
  return counts;
}

std::string confusion_table(const Confusion& counts) {
  constexpr std::string_view kCorner = "answer \\ prediction";
  std::vector<std::string> labels;
  size_t width = kCorner.size();
  for (const auto& [answer, row] : counts) {
    labels.push_back(answer);
    width = std::max(width, on_one_line(answer).size());
  }
  if (std::ranges::any_of(counts, [](const auto& row) { return row.second.contains(kOtherLabel); }))
    labels.emplace_back(kOtherLabel);
  const auto line = [&](std::string_view first, const auto& cell_of) {
    std::string text = fmt::format("\n{:<{}}", first, width);
    for (const std::string& label : labels)
      text += fmt::format("  {:>{}}", cell_of(label), std::max<size_t>(on_one_line(label).size(), 5));
    return text;
  };
  std::string table = line(kCorner, on_one_line);
  for (const auto& [answer, row] : counts)
    table += line(on_one_line(answer),
                  [&own = row](const std::string& label) { return own.contains(label) ? own.at(label) : 0; });
  return table;
}

// Where answers were generated, only wrong ones count. They are ranked by their loss.
void add_worst_rows(const std::vector<Json>& rows, int64_t count, Report& report) {
  std::vector<const Json*> worst;
  for (const Json& row : rows) {
    if (!row["loss"].is_null() && row.value("verdict", "wrong") == "wrong") worst.push_back(&row);
  }
  std::ranges::stable_sort(worst, std::greater(), [](const Json* row) { return (*row)["loss"].get<double>(); });
  worst.resize(std::min<size_t>(worst.size(), count));
  report.json["worst"] = Json::array();
  if (!worst.empty()) report.text += "\n\nThe worst rows:";
  for (const Json* row : worst) {
    report.json["worst"].push_back(*row);
    report.text += fmt::format("\n{} (loss {:.4f})", (*row)["row"].get<std::string>(), (*row)["loss"].get<double>());
    for (const std::string key : {"prompt", "answer", "prediction"}) {
      if (row->contains(key)) report.text += fmt::format("\n  {:<12}{}", key + ":", on_one_line((*row)[key]));
    }
  }
}

}  // namespace

Findings describe_scores(const data::Dataset& dataset, const std::optional<data::TextFormat>& format,
                         const Scores& tuned, const std::optional<Scores>& base, int64_t worst) {
  Findings findings{.report = summary_of(tuned)};
  Report& report = findings.report;
  const bool has_predictions = tuned.answered() > 0;
  const auto prompt_text = format ? std::optional(PromptText(*format)) : std::nullopt;
  for (size_t index = 0; index < tuned.rows.size(); ++index) {
    Json& row = findings.rows.emplace_back(Json{{"row", dataset.places()[index]}});
    if (format) {
      const Question question = last_question(dataset.examples[index], format->stops);
      row["prompt"] = (*prompt_text)(question.prompt);
      row["answer"] = readable_text(format->tokenizer, question.answer);
    }
    add_score(tuned.rows[index], has_predictions, "", row);
    if (base) add_score(base->rows[index], has_predictions, "base_", row);
  }
  if (base) {
    const Report before = summary_of(*base);
    report.json["base"] = before.json;
    report.text += "\nThe base: " + before.text;
  }
  if (const auto confusion = has_predictions ? confusion_of(findings.rows) : std::nullopt) {
    report.json["confusion"] = *confusion;
    report.text += "\n" + confusion_table(*confusion);
  }
  add_worst_rows(findings.rows, worst, report);
  return findings;
}

}  // namespace graft::workflows
