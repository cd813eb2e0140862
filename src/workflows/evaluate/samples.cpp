#include "workflows/evaluate/samples.h"

#include "infer/generator.h"
#include "workflows/evaluate/own_rows.h"
#include "workflows/evaluate/scoring.h"

namespace graft::workflows {

report::Samples sample_replies(const fs::path& run, int64_t count, Compute compute) {
  constexpr int64_t kLongestReply = 128;
  if (count == 0 || !is_tuned_model(run) || row_kind_of(run) == data::RowKind::kPrompts) return {};
  check_base_is_at_hand(run);
  const auto backend = compute.start(Work::kGeneration);
  TunedModel tuned({.adapter = fs::absolute(run).string(), .text = {.date = date_of_run(run)}}, *backend,
                   {.read_once = false});
  if (!tuned.format) return {};
  report::Samples samples{.are_held_out = has_validation_rows(run)};
  data::Dataset rows =
      own_rows(tuned, samples.are_held_out ? data::Split::kValidation : data::Split::kTrain, compute.thread_count());
  if (data::is_preference(row_kind_of(run))) rows = rows.side(data::kChosen);

  const text::Tokenizer& tokenizer = tuned.format->tokenizer;
  const PromptText prompt_text(*tuned.format);
  std::vector<infer::Request> requests;
  count = std::min(count, std::ssize(rows.examples));
  for (int64_t i = 0; i < count; ++i) {
    const Question question = last_question(rows.examples[i * rows.examples.size() / count], tuned.stops);
    const bool is_plain_text = question.prompt.size() < 2;
    if (is_plain_text || std::ssize(question.prompt) >= tuned.decoder.config.max_positions) continue;
    samples.rows.push_back({prompt_text(question.prompt), readable_text(tokenizer, question.answer)});
    requests.push_back({.prompt = question.prompt, .max_tokens = kLongestReply, .stop_tokens = tuned.stops});
  }
  const auto answer = [&](const model::Decoder& decoder, const model::Adapter& adapter,
                          std::string report::Sample::* reply) {
    const parallel::Group one_rank;
    infer::Model model(decoder, adapter, *backend, one_rank);
    const auto on_reply = [&](size_t index, const infer::Reply& made) {
      samples.rows[index].*reply = fmt::format("{}{}", readable_text(tokenizer, made.tokens), made.stopped ? "" : "…");
    };
    infer::generate(model, requests, cache_budget(*backend), {.on_reply = on_reply});
  };
  answer(tuned.decoder, tuned.adapter, &report::Sample::after);
  try {
    with_base_model(tuned, *backend,
                    [&](const model::Decoder& base) { answer(base, model::no_adapter(), &report::Sample::before); });
  } catch (const InputError&) {
    samples.has_before = false;
  }
  return samples;
}

}  // namespace graft::workflows
