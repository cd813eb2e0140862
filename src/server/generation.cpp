#include "server/generation.h"

namespace graft::server {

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
    if (query_.route == Route::kChat)
      choices_.back().parser.emplace(query_.rules->syntax(), query_.rules->end_of(request.prompt), query_.tools);
  }
}

Generation::~Generation() { metrics_.count_aborted(static_cast<int64_t>(open_)); }

Usage Generation::usage() const {
  Usage usage;
  for (size_t index = 0; index < choices_.size(); ++index) {
    usage.completion_tokens += query_.drops_reply ? 0 : choices_[index].progress.tokens;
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

void Generation::add_echo(Choice& choice, std::vector<infer::Token> prompt_scores) const {
  const Prompt& prompt = query_.echoes[choice.delta.index / query_.n];
  choice.delta.parts.content = prompt.text;
  choice.characters = count_characters(prompt.text);
  if (!prompt_scores.empty()) choice.delta.offsets = prompt.offsets;
  choice.delta.echoed_tokens = prompt_scores.size();
  choice.delta.tokens = std::move(prompt_scores);
}

std::string Generation::text_of(Choice& choice, const infer::Token& token, bool may_stop) const {
  if (!choice.detokenizer) return "";
  std::string shown;
  const auto show = [&](const std::string& text) {
    choice.characters += count_characters(text);
    if (!choice.stops.found()) shown += may_stop ? choice.stops.add(text) : text;
  };
  const int32_t id = token.chosen.id;
  const bool is_special = query_.model.text->format->tokenizer.is_special(id);
  const bool is_hidden = token.finish == Finish::kStop
                             ? !query_.keeps_stop || (query_.skips_special_tokens && is_special)
                             : query_.skips_special_tokens && is_special && !query_.rules->is_marker(id);
  if (!is_hidden) show(choice.detokenizer->add(id));
  if (token.finish != Finish::kNotYet) show(choice.detokenizer->finish());
  if (!is_hidden || !may_stop || choice.stops.found()) return shown;
  shown += choice.stops.add_hidden(choice.detokenizer->bytes_of(id));
  return choice.stops.found() ? shown + choice.detokenizer->finish() : shown;
}

void Generation::add_text(Choice& choice, std::string_view text) const {
  text::ReplyParts& parts = choice.delta.parts;
  if (!choice.parser) {
    parts.content += text;
    return;
  }
  choice.parser->add(text, parts);
  if (choice.delta.finish != Finish::kNotYet) choice.parser->finish(parts);
  if (!query_.includes_reasoning) parts.reasoning.clear();
  if (!query_.constraints.tools.allows_several && parts.calls.size() > 1) parts.calls.resize(1);
}

void Generation::add(infer::Replies::Piece piece) {
  Choice& choice = choices_[piece.index];
  ChoiceDelta& delta = choice.delta;
  const infer::Token& token = piece.token;
  if (choice.progress.tokens == 0) choice.cached_tokens = token.cached_tokens;
  if (choice.progress.tokens == 0 && !query_.echoes.empty()) add_echo(choice, std::move(piece.prompt_scores));
  metrics_.count_token(choice.progress, piece.began, piece.made);

  choice.has_delta = true;
  if (query_.drops_reply) return close(choice, Finish::kLength);
  if (query_.reports_tokens()) delta.offsets.push_back(choice.characters);
  add_text(choice,
           text_of(choice, token, /*may_stop=*/choice.progress.tokens > query_.requests[piece.index].min_tokens));
  Finish finish = token.finish;
  if (const auto& stop = choice.stops.found()) {
    finish = Finish::kStop;
    delta.stop_reason = *stop;
    replies_.cancel(piece.index);
  } else if (token.finish == Finish::kStop && std::ranges::count(query_.stop_token_ids, token.chosen.id) > 0) {
    delta.stop_reason = token.chosen.id;
  }
  if (query_.reports_tokens()) delta.tokens.push_back(std::move(piece.token));
  if (finish != Finish::kNotYet) close(choice, finish);
}

void Generation::close(Choice& choice, Finish finish) {
  choice.delta.finish = finish;
  add_text(choice, choice.stops.flush());
  choice.is_open = false;
  --open_;
  metrics_.count_finished(choice.progress, finish);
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
