#include "workflows/evaluate.h"

#include <cmath>
#include <set>

#include "base/log.h"
#include "base/plural.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "data/names.h"
#include "data/report.h"
#include "data/sequences.h"
#include "infer/generator.h"
#include "train/evaluation.h"

namespace graft::workflows {
namespace {

constexpr int64_t kMicroBatchTokens = 1024;
constexpr int64_t kGpuMicroBatchTokens = 8192;
constexpr int64_t kRowsAtOnce = 32;

// Returns up to kRowsAtOnce rows, each truncated to `length`, without those that then have no trained token.
std::vector<data::Example> rows_from(int64_t first, const data::Dataset& dataset, int64_t length) {
  std::vector<data::Example> rows;
  for (int64_t row = first; row < std::min(first + kRowsAtOnce, std::ssize(dataset.examples)); ++row) {
    if (data::Example truncated = data::cut_to(dataset.examples[row], length); truncated.trained_tokens() > 0)
      rows.push_back(std::move(truncated));
  }
  return rows;
}

train::Evaluation mean_loss(const model::Schedule& schedule, const model::Adapter& adapter,
                            const data::Dataset& dataset, int64_t length) {
  const int64_t rows = std::ssize(dataset.examples);
  const int64_t most_tokens = schedule.backend.device().is_cpu() ? kMicroBatchTokens : kGpuMicroBatchTokens;
  Progress progress("loss", rows);
  train::Evaluation total;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    std::vector<data::Example> examples = rows_from(first, dataset, length);
    if (examples.empty()) continue;
    const train::Evaluation part = train::evaluate(schedule, std::move(examples),
                                                   schedule.decoder.packing(adapter, most_tokens, /*training=*/false));
    total.loss += part.loss * static_cast<double>(part.trained_tokens);
    total.trained_tokens += part.trained_tokens;
    progress.update(std::min(first + kRowsAtOnce, rows));
  }
  if (total.trained_tokens == 0)
    throw InputError("every answer starts beyond the limit of {} tokens; raise {}", length, spell("max-length"));
  total.loss /= static_cast<double>(total.trained_tokens);
  if (!std::isfinite(total.loss)) throw Error("the loss is {}; check the model's weights", total.loss);
  return total;
}

struct Matches {
  int64_t right = 0;
  int64_t scored = 0;  // A row that is longer than the model's context can't be scored.
};

// Counts the rows whose last answer the model writes greedily, and then stops. Space around an answer is ignored.
Matches exact_matches(const model::Schedule& schedule, const TunedModel& tuned, const data::Dataset& dataset) {
  constexpr int64_t kSpareTokens = 8;  // The model may write the same text with more tokens.
  const text::Tokenizer& tokenizer = tuned.text().tokenizer;
  const int64_t context = tuned.decoder.config.max_positions;
  const int64_t rows = std::ssize(dataset.examples);
  std::set<std::string> truncated_places;
  for (std::string place : dataset.cut) truncated_places.insert(std::move(place));
  Progress progress("generate", rows);
  infer::Model model(tuned.decoder, tuned.adapter, schedule.backend, schedule.group);
  Matches matches;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t last = std::min(first + kRowsAtOnce, rows);
    std::vector<infer::Request> requests;
    std::vector<std::string> answers;
    for (int64_t row = first; row < last; ++row) {
      const data::Example example = dataset.examples[row].sequences().back();
      const int64_t end = model::needed_tokens(example) + 1;
      if (end > context || truncated_places.contains(dataset.places()[row])) continue;
      int64_t begin = end;
      while (example.labels[begin - 1] != data::kIgnored) --begin;
      std::vector<int32_t> answer(example.ids.begin() + begin, example.ids.begin() + end);
      if (std::ranges::find(tuned.stops, answer.back()) != tuned.stops.end()) answer.pop_back();
      answers.emplace_back(data::trimmed(tokenizer.decode(answer)));
      requests.push_back({.prompt = {example.ids.begin(), example.ids.begin() + begin},
                          .max_tokens = std::min(end + kSpareTokens, context) - begin,
                          .stop_tokens = tuned.stops});
    }
    if (requests.empty()) continue;
    const std::vector<infer::Reply> replies = infer::generate(model, std::move(requests));
    for (size_t i = 0; i < replies.size(); ++i) {
      if (replies[i].stopped && data::trimmed(tokenizer.decode(replies[i].tokens)) == answers[i]) ++matches.right;
    }
    matches.scored += std::ssize(replies);
    progress.update(last);
  }
  if (matches.scored == 0)
    throw InputError("{}: every row is longer than the model's {} positions", spell("generate"), context);
  return matches;
}

}  // namespace

Options EvaluateSpec::options() {
  Options all;
  model.declare(all);
  data.declare(all);
  all.push_back({.name = "generate",
                 .target = &generate,
                 .help = "Also generate each row's last answer, and report exact match"});
  compute.declare(all);
  return all;
}

Report evaluate(EvaluateSpec spec) {
  if (spec.generate && spec.data.train_on == "all")
    throw InputError("{} needs answers to compare with; leave out {}", spell("generate"), spell("train-on", "all"));

  const auto backend = spec.compute.start(Work::kEvaluation);
  TunedModel tuned(spec.model, *backend, {.read_once = false});
  if (spec.generate) tuned.text();
  spec.data.remember(tuned.peft ? tuned.adapter_folder : tuned.base_folder);
  // Only a whole answer can be compared, so when generating, the length limit truncates rows only for the loss.
  const int64_t loss_length = spec.data.max_length.value_or(INT32_MAX);
  if (spec.generate && spec.data.max_length)
    spec.data.max_length = std::max(loss_length, tuned.decoder.config.max_positions);
  const data::Dataset dataset =
      spec.data.load(spec.data.sources, data::Split::kValidation, tuned.decoder.config,
                     tuned.decoder.vocabulary_size(tuned.adapter), tuned.format, spec.compute.thread_count());
  log::info("{}; {}", data::summarize(dataset), backend->description());

  const parallel::Group group;
  const model::Schedule schedule{tuned.decoder, *backend, group};
  const auto [loss, trained_tokens, no_signal, no_metrics] = mean_loss(schedule, tuned.adapter, dataset, loss_length);
  Json result = {{"loss", loss}, {"perplexity", std::exp(loss)}, {"trained_tokens", trained_tokens}};
  std::string text =
      fmt::format("loss {:.4f}, perplexity {:.2f}, over {}", loss, std::exp(loss), counted(trained_tokens, "token"));
  if (spec.generate) {
    const auto [right, scored] = exact_matches(schedule, tuned, dataset);
    const double share = static_cast<double>(right) / static_cast<double>(scored);
    result.update({{"exact_match", share}, {"scored_rows", scored}});
    text += fmt::format("; exact match {:.1f}% of {}", 100 * share, counted(scored, "row"));
    if (const int64_t others = std::ssize(dataset.examples) - scored; others > 0)
      text += fmt::format(" ({} more {} too long for the model)", others, others == 1 ? "is" : "are");
  }
  return {result, text};
}

}  // namespace graft::workflows
