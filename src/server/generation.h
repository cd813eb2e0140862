// A query that is being generated. It turns the engine's tokens into each choice's text.
#pragma once

#include <deque>

#include "server/api/query.h"
#include "server/metrics.h"
#include "server/stop_strings.h"
#include "text/chat/reply_parser.h"
#include "text/detokenizer.h"

namespace graft::server {

// What has been added to a choice since it was last read.
struct ChoiceDelta {
  size_t index = 0;
  bool is_first = true;
  text::ReplyParts parts;  // A completion has only content. A chat's calls all come with its finish.
  // Filled only if the query reports tokens. They include a stop token, and those that spell a stop string.
  std::vector<infer::Token> tokens;
  size_t echoed_tokens = 0;      // This many of them are the prompt's.
  std::vector<int64_t> offsets;  // For each token, how many characters of the reply come before it.
  infer::Finish finish = infer::Finish::kNotYet;
  Json stop_reason;  // The client's stop string or token, if one ended it.
};

struct Usage {
  int64_t prompt_tokens = 0, cached_tokens = 0, completion_tokens = 0;
};

// Destroying a Generation cancels its unfinished choices.
class Generation {
 public:
  using Clock = infer::Replies::Clock;

  // Throws what Engine::submit throws.
  Generation(Query query, infer::Engine& engine, Metrics& metrics, Clock::time_point arrived);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  const Query& query() const { return query_; }
  bool is_done() const { return open_ == 0; }
  Usage usage() const;

  // Waits up to `timeout` for more tokens. It takes only a limited number at a time, so that the events of a stream
  // stay small when the client has fallen behind.
  void advance(std::chrono::milliseconds timeout);
  // Returns and clears the delta of each choice that has one, in order.
  std::vector<ChoiceDelta> take_deltas();

 private:
  struct Choice {
    std::optional<text::Detokenizer> detokenizer;
    StopStrings stops;
    std::optional<text::ReplyParser> parser;  // It is for chats.
    ChoiceDelta delta;
    ChoiceProgress progress;
    int64_t characters = 0;
    int64_t cached_tokens = 0;
    bool has_delta = false;
    bool is_open = true;
  };

  void add(infer::Replies::Piece piece);
  void close(Choice& choice, infer::Finish finish);
  void add_echo(Choice& choice, std::vector<infer::Token> prompt_scores) const;
  // Returns the text that a token adds, up to any stop string.
  std::string text_of(Choice& choice, const infer::Token& token, bool may_stop) const;
  void add_text(Choice& choice, std::string_view text) const;

  const Query query_;
  Metrics& metrics_;
  infer::Replies replies_;
  std::deque<infer::Replies::Piece> backlog_;  // Taken from `replies_`, and not yet added to their choices.
  std::vector<Choice> choices_;
  size_t open_;
};

}  // namespace graft::server
