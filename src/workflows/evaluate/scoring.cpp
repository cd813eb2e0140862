#include "workflows/evaluate/scoring.h"

#include <cmath>
#include <set>

#include "base/progress.h"
#include "base/spelling.h"
#include "data/names.h"
#include "data/sequences.h"
#include "infer/generator.h"
#include "text/detokenizer.h"
#include "train/step.h"
#include "workflows/evaluate/same_answer.h"

namespace graft::workflows {
namespace {

constexpr int64_t kMicroBatchTokens = 1024;
constexpr int64_t kGpuMicroBatchTokens = 8192;
constexpr size_t kRowsScoredAtOnce = 32;

void add_losses(const Scoring& scoring, const model::Schedule& schedule, const model::Adapter& adapter,
                Progress& progress, Scores& scores) {
  const int64_t most_tokens = schedule.backend.device().is_cpu() ? kMicroBatchTokens : kGpuMicroBatchTokens;
  const model::Packing packing = schedule.decoder.packing(adapter, most_tokens, /*training=*/false);
  for (size_t next = 0; next < scores.rows.size();) {
    std::vector<data::Example> examples;
    std::vector<RowScore*> rows;
    for (; next < scores.rows.size() && rows.size() < kRowsScoredAtOnce; ++next) {
      data::Example example = data::cut_to(scoring.dataset.examples[next], scoring.loss_length);
      if (example.trained_tokens() == 0) continue;
      examples.push_back(std::move(example));
      rows.push_back(&scores.rows[next]);
    }
    if (rows.empty()) continue;
    const train::Step step({std::move(examples), [](size_t) { return 0; }}, packing, 1, schedule.backend,
                           schedule.group);
    step.score(schedule, adapter, [&](const model::Batch& batch, const Tensor& log_probabilities) {
      const Tensor values = log_probabilities.cpu().contiguous();
      for (size_t i = 0; i < batch.output_rows.size(); ++i) {
        RowScore& row = *rows[batch.output_rows[i]];
        row.summed_loss -= values.const_data_ptr<float>()[i];
        ++row.trained_tokens;
      }
    });
    progress.update(static_cast<int64_t>(next));
  }
}

void add_predictions(const Scoring& scoring, infer::Model& model, int64_t cache_bytes, const std::string& label,
                     Scores& scores) {
  constexpr int64_t kSpareTokens = 8;
  const int64_t context = model.config().max_positions;
  std::set<std::string> truncated_places;
  for (std::string place : scoring.dataset.cut) truncated_places.insert(std::move(place));
  std::vector<infer::Request> requests;
  std::vector<std::pair<size_t, std::string>> answers;  // Each has its row's index.
  for (size_t row = 0; row < scores.rows.size(); ++row) {
    const data::Example example = scoring.dataset.examples[row];
    if (model::needed_tokens(example.sequences().back()) >= context ||
        truncated_places.contains(scoring.dataset.places()[row]))
      continue;
    Question question = last_question(example, scoring.stops);
    answers.emplace_back(row, readable_text(scoring.format->tokenizer, question.answer));
    // The model may write the same text with more tokens, or the same JSON with more spaces.
    requests.push_back({.prompt = question.prompt,
                        .max_tokens = 2 * std::ssize(question.answer) + kSpareTokens,
                        .stop_tokens = scoring.stops,
                        .constraint = scoring.masks.after(question.prompt)});
  }
  if (requests.empty())
    throw InputError("{}: every row is longer than the model's {} positions", spell("generate"), context);
  Progress progress(label + "generate", std::ssize(requests));
  int64_t done = 0;
  const auto on_reply = [&](size_t index, const infer::Reply& reply) {
    RowScore& row = scores.rows[answers[index].first];
    row.prediction = readable_text(scoring.format->tokenizer, reply.tokens);
    row.is_right = reply.stopped && is_same_answer(*row.prediction, answers[index].second);
    progress.update(++done);
  };
  infer::generate(model, std::move(requests), cache_bytes, {.on_reply = on_reply});
}

}  // namespace

Question last_question(const data::Example& row, std::span<const int32_t> stops) {
  const data::Example example = row.sequences().back();
  const int64_t end = model::needed_tokens(example) + 1;
  int64_t begin = end;
  while (example.labels[begin - 1] != data::kIgnored) --begin;
  Question question{{example.ids.begin(), example.ids.begin() + begin},
                    {example.ids.begin() + begin, example.ids.begin() + end}};
  if (std::ranges::count(stops, question.answer.back()) > 0) question.answer.pop_back();
  return question;
}

std::string readable_text(const text::Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  return text::with_valid_utf8(std::string(data::trimmed(tokenizer.decode(ids))));
}

PromptText::PromptText(const data::TextFormat& format) : tokenizer_(format.tokenizer) {
  constexpr std::string_view kMark = "QUESTION";
  text::Chat chat;
  chat.messages.push_back({{"role", "user"}, {"content", kMark}});
  try {
    const std::string text = tokenizer_.decode(data::encode_prompt(format, chat));
    if (const size_t mark = text.rfind(kMark); mark != std::string::npos) {
      before_ = text.substr(0, mark);
      after_ = text.substr(mark + kMark.size());
    }
  } catch (const InputError&) {  // The template refuses a lone question, so prompts are shown whole.
    return;
  }
}

std::string PromptText::operator()(const std::vector<int32_t>& prompt) const {
  std::string text = tokenizer_.decode(prompt);
  if (text.starts_with(before_)) text.erase(0, before_.size());
  if (text.ends_with(after_)) text.resize(text.size() - after_.size());
  return text::with_valid_utf8(std::move(text));
}

RowScore Scores::total() const {
  RowScore sum;
  for (const RowScore& row : rows) {
    sum.summed_loss += row.summed_loss;
    sum.trained_tokens += row.trained_tokens;
  }
  return sum;
}

int64_t Scores::answered() const {
  return std::ranges::count_if(rows, [](const RowScore& row) { return row.prediction.has_value(); });
}

double Scores::share_right() const {
  return static_cast<double>(std::ranges::count_if(rows, &RowScore::is_right)) / static_cast<double>(answered());
}

Scores Scoring::operator()(const model::Decoder& decoder, const model::Adapter& adapter, const ops::Backend& backend,
                           const std::string& label) const {
  const parallel::Group one_rank;
  Scores scores{std::vector<RowScore>(dataset.examples.size())};
  {
    Progress progress(label + "loss", std::ssize(scores.rows));
    add_losses(*this, {decoder, backend, one_rank}, adapter, progress, scores);
  }
  const RowScore total = scores.total();
  if (total.trained_tokens == 0)
    throw InputError("every answer starts beyond the limit of {} tokens; raise {}", loss_length, spell("max-length"));
  if (!std::isfinite(total.loss())) throw Error("the loss is {}; check the model's weights", total.loss());
  if (format != nullptr) {
    infer::Model model(decoder, adapter, backend, one_rank);
    add_predictions(*this, model, cache_budget(backend), label, scores);
  }
  return scores;
}

}  // namespace graft::workflows
