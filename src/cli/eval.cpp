#include <cmath>

#include "base/log.h"
#include "base/progress.h"
#include "cli/commands.h"
#include "cli/data_options.h"
#include "cli/tuned_model.h"
#include "data/names.h"
#include "data/report.h"
#include "infer/generator.h"
#include "model/loading.h"
#include "train/trainer.h"

namespace graft::cli {
namespace {

constexpr int64_t kMicroBatchTokens = 1024;
constexpr int64_t kGpuMicroBatchTokens = 8192;
constexpr int64_t kRowsAtOnce = 32;

using StoredExamples = data::Stored<data::Example>;

std::vector<data::Example> rows_from(int64_t first, const StoredExamples& examples) {
  std::vector<data::Example> rows(std::min(kRowsAtOnce, std::ssize(examples) - first));
  for (data::Example& row : rows) row = examples[first++];
  return rows;
}

train::Evaluation mean_loss(const model::Schedule& schedule, const StoredExamples& examples) {
  const int64_t rows = std::ssize(examples);
  const int64_t most_tokens = schedule.backend.device().is_cpu() ? kMicroBatchTokens : kGpuMicroBatchTokens;
  Progress progress("loss", rows);
  train::Evaluation total;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const train::Evaluation part = train::evaluate(schedule, rows_from(first, examples),
                                                   schedule.decoder.packing(most_tokens, /*training=*/false));
    total.loss += part.loss * static_cast<double>(part.trained_tokens);
    total.trained_tokens += part.trained_tokens;
    progress.update(std::min(first + kRowsAtOnce, rows));
  }
  total.loss /= static_cast<double>(total.trained_tokens);
  if (!std::isfinite(total.loss)) throw Error("the loss is {}; check the model's weights", total.loss);
  return total;
}

// The share of rows whose last answer the model writes greedily, and then stops. Space around an answer is ignored.
double exact_match(const model::Schedule& schedule, const TunedModel& tuned, const StoredExamples& examples) {
  constexpr int64_t kSpareTokens = 8;  // The same text can be spelt with more tokens.
  const text::Tokenizer& tokenizer = tuned.text().tokenizer;
  const int64_t rows = std::ssize(examples);
  Progress progress("generate", rows);
  infer::Model model(tuned.decoder, schedule.backend, schedule.group);
  int64_t matches = 0;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    std::vector<infer::Request> requests;
    std::vector<std::string> answers;
    for (const data::Example& example : rows_from(first, examples)) {
      const int64_t end = model::needed_tokens(example) + 1;
      int64_t begin = end;
      while (example.labels[begin - 1] != data::kIgnored) --begin;
      std::vector<int32_t> answer(example.ids.begin() + begin, example.ids.begin() + end);
      if (std::ranges::find(tuned.stops, answer.back()) != tuned.stops.end()) answer.pop_back();
      answers.emplace_back(data::trimmed(tokenizer.decode(answer)));
      requests.push_back({.prompt = {example.ids.begin(), example.ids.begin() + begin},
                          .max_tokens = end - begin + kSpareTokens,
                          .stop_tokens = tuned.stops});
    }
    const std::vector<infer::Reply> replies = infer::generate(model, std::move(requests));
    for (size_t i = 0; i < replies.size(); ++i) {
      if (replies[i].stopped && data::trimmed(tokenizer.decode(replies[i].tokens)) == answers[i]) ++matches;
    }
    progress.update(first + std::ssize(replies));
  }
  return static_cast<double>(matches) / static_cast<double>(rows);
}

}  // namespace

int eval_command(Arguments arguments) {
  ModelOptions model;
  DataOptions input;
  Compute compute;
  bool generate = false;
  bool json = false;
  Options options;
  model.declare(options);
  input.declare(options);
  options.insert(options.end(), {{.name = "generate",
                                  .target = &generate,
                                  .help = "Also generate each row's last answer, and report exact match"},
                                 {.name = "json", .target = &json, .help = "Print the result as JSON"}});
  compute.declare(options);
  const Usage usage{"eval", "Measures the mean loss over the data's trained tokens.",
                    "graft eval --adapter runs/first --data test.jsonl --generate"};
  if (!parse_options(usage, options, arguments)) return 0;
  if (generate && input.train_on == "all")
    throw InputError("--generate needs answers to compare with; leave out --train-on all");

  const auto backend = compute.start(Work::kFrozenWeights);
  TunedModel tuned(model, *backend);
  model::read_into_memory(tuned.decoder);
  if (generate) tuned.text();
  const data::Dataset dataset =
      input.load(input.data, data::Split::kValidation, tuned.decoder.config, tuned.format, compute.thread_count());
  log::info("{}; {}", data::summarize(dataset), backend->description());

  const parallel::Group group;
  const model::Schedule schedule{tuned.decoder, *backend, group};
  const auto [loss, trained_tokens] = mean_loss(schedule, dataset.examples);
  Json result = {{"loss", loss}, {"perplexity", std::exp(loss)}, {"trained_tokens", trained_tokens}};
  std::string text =
      fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens", loss, std::exp(loss), trained_tokens);
  if (generate) {
    const double share = exact_match(schedule, tuned, dataset.examples);
    result["exact_match"] = share;
    text += fmt::format("; exact match {:.1f}% of {} rows", 100 * share, dataset.examples.size());
  }
  fmt::print("{}\n", json ? result.dump() : text);
  return 0;
}

}  // namespace graft::cli
