// OpenAI's shapes for a completion, with vLLM's extra fields.
#pragma once

#include "server/generation.h"

namespace graft::server {

class ReplyFormat {
 public:
  using Send = std::function<bool(std::string_view bytes)>;  // False if no more is wanted.

  explicit ReplyFormat(const Query& query);

  // Sends the reply in pieces, the same on every call. With logprobs its text is several times the size of `choices`,
  // and as a JSON value it would be some 80 times, so neither is ever held whole.
  void write_whole(std::span<const Gain> choices, const Usage& usage, const Send& send) const;
  // Server-sent events: one for each gain that has something to say.
  std::string events(std::vector<Gain> gains) const;
  std::string last_events(const Usage& usage) const;

 private:
  class Writer;

  void write_reply(Writer& out, std::span<const Gain> gains, const std::optional<Json>& usage) const;
  void write_choice(Writer& out, const Gain& gain) const;
  void write_chat_logprobs(Writer& out, const Gain& gain) const;
  void write_completion_logprobs(Writer& out, const Gain& gain) const;
  std::string event_of(std::span<const Gain> gains, const std::optional<Json>& usage) const;
  std::string name_of(int32_t token) const;

  const Query& query_;
  std::optional<text::Detokenizer> detokenizer_;
  Json head_;  // What every event repeats.
};

std::string event(std::string_view data);

}  // namespace graft::server
