// Writes completions in OpenAI's format, with vLLM's extra fields, either whole or as a stream of events.
#pragma once

#include "server/generation.h"

namespace graft::server {

class ReplyFormat {
 public:
  using Send = std::function<bool(std::string_view bytes)>;  // Returns false if the client wants no more.

  explicit ReplyFormat(const Query& query);

  // Sends the whole reply in pieces; every call sends the same bytes. With logprobs the reply's text is several times
  // the size of `choices`, and as a JSON value it would be about 80 times, so neither is ever held in full.
  void write_whole(std::span<const ChoiceDelta> choices, const Usage& usage, const Send& send) const;
  // Returns server-sent events, one for each choice that has something new to report.
  std::string events(std::vector<ChoiceDelta> deltas) const;
  std::string last_events(const Usage& usage) const;

 private:
  class Writer;

  void write_reply(Writer& out, std::span<const ChoiceDelta> deltas, const std::optional<Json>& usage) const;
  void write_choice(Writer& out, const ChoiceDelta& delta) const;
  void write_chat_logprobs(Writer& out, const ChoiceDelta& delta) const;
  void write_completion_logprobs(Writer& out, const ChoiceDelta& delta) const;
  std::string event_of(std::span<const ChoiceDelta> deltas, const std::optional<Json>& usage) const;
  Json message_of(const ChoiceDelta& delta) const;
  std::string name_of(int32_t token) const;

  const Query& query_;
  std::optional<text::Detokenizer> detokenizer_;
  Json head_;  // The fields that every event repeats.
  uint64_t call_seed_ = 0;
};

std::string event(std::string_view data);

}  // namespace graft::server
