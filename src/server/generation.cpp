#include "server/generation.h"

namespace graft::server {
namespace {

int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

using infer::Finish;

Generation::Generation(Query query, infer::Engine& engine, Metrics& metrics, Clock::time_point arrived)
    : query_(std::move(query)),
      metrics_(metrics),
      replies_(engine.submit(query_.requests)),
      open_(query_.requests.size()) {
  std::optional<text::Detokenizer> detokenizer;
  if (const auto& format = query_.model.text->format) detokenizer.emplace(format->tokenizer);
  for (const infer::Request& request : query_.requests) {
    choices_.push_back({.detokenizer = detokenizer,
                        .stops = {query_.stop_strings, query_.keeps_stop},
                        .delta = {.index = choices_.size()},
                        .progress = {.arrived = arrived, .prompt_tokens = std::ssize(request.prompt)}});
  }
}

Generation::~Generation() { metrics_.count_aborted(static_cast<int64_t>(open_)); }

Usage Generation::usage() const {
  Usage usage;
  for (size_t index = 0; index < choices_.size(); ++index) {
    usage.completion_tokens += choices_[index].progress.tokens;
    if (index % query_.n != 0) continue;  // A prompt counts once, however many choices it has.
    usage.prompt_tokens += choices_[index].progress.prompt_tokens;
    usage.cached_tokens += choices_[index].cached_tokens;
  }
  return usage;
}

void Generation::advance(std::chrono::milliseconds timeout) {
  constexpr int kMostTokens = 256;
  if (backlog_.empty()) std::ranges::move(replies_.take(timeout), std::back_inserter(backlog_));
  for (int taken = 0; taken < kMostTokens && !backlog_.empty(); ++taken, backlog_.pop_front()) {
    if (choices_[backlog_.front().index].is_open) add(std::move(backlog_.front()));
  }
}

void Generation::add_text(Choice& choice, const infer::Token& token, bool may_stop) const {
  if (!choice.detokenizer) return;
  const auto show = [&](const std::string& text) {
    choice.characters += count_characters(text);
    if (!choice.stops.found()) choice.delta.text += may_stop ? choice.stops.add(text) : text;
  };
  const int32_t id = token.chosen.id;
  const bool is_hidden = (token.finish == Finish::kStop && !query_.keeps_stop) ||
                         (query_.skips_special_tokens && query_.model.text->format->tokenizer.is_special(id));
  if (!is_hidden) show(choice.detokenizer->add(id));
  if (token.finish != Finish::kNotYet) show(choice.detokenizer->finish());
  if (!is_hidden || !may_stop || choice.stops.found()) return;
  choice.delta.text += choice.stops.add_hidden(choice.detokenizer->bytes_of(id));
  if (choice.stops.found()) choice.delta.text += choice.detokenizer->finish();
}

void Generation::add(infer::Replies::Piece piece) {
  Choice& choice = choices_[piece.index];
  ChoiceDelta& delta = choice.delta;
  const infer::Token& token = piece.token;
  if (choice.progress.tokens == 0) choice.cached_tokens = token.cached_tokens;
  metrics_.count_token(choice.progress, piece.began, piece.made);

  choice.has_delta = true;
  if (query_.reports_tokens()) delta.offsets.push_back(choice.characters);
  add_text(choice, token, /*may_stop=*/choice.progress.tokens > query_.requests[piece.index].min_tokens);
  delta.finish = token.finish;
  if (const auto& stop = choice.stops.found()) {
    delta.finish = Finish::kStop;
    delta.stop_reason = *stop;
    replies_.cancel(piece.index);
  } else if (token.finish == Finish::kStop && std::ranges::count(query_.stop_token_ids, token.chosen.id) > 0) {
    delta.stop_reason = token.chosen.id;
  }
  if (query_.reports_tokens()) delta.tokens.push_back(std::move(piece.token));
  if (delta.finish == Finish::kNotYet) return;

  delta.text += choice.stops.flush();
  choice.is_open = false;
  --open_;
  metrics_.count_finished(choice.progress, delta.finish);
}

std::vector<ChoiceDelta> Generation::take_deltas() {
  std::vector<ChoiceDelta> deltas;
  for (Choice& choice : choices_) {
    if (!std::exchange(choice.has_delta, false)) continue;
    deltas.push_back(std::exchange(choice.delta, {.index = choice.delta.index, .is_first = false}));
  }
  return deltas;
}

}  // namespace graft::server
