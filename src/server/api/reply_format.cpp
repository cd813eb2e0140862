#include "server/api/reply_format.h"

#include <fmt/ranges.h>

#include <ctime>
#include <random>

#include "base/random.h"
#include "server/api/body.h"

namespace graft::server {
namespace {

// JSON has no infinity, so OpenAI's API reports -9999 in its place.
double finite(float logprob) { return logprob > -9999 ? logprob : -9999; }

// Mistral's templates take only ids of nine letters and digits, so every call gets one of those.
std::string call_id(uint64_t key) {
  constexpr std::string_view kCharacters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id;
  for (; id.size() < 9; key /= kCharacters.size()) id += kCharacters[key % kCharacters.size()];
  return id;
}

Json usage_json(const Usage& usage) {
  Json json;
  json["prompt_tokens"] = usage.prompt_tokens;
  json["completion_tokens"] = usage.completion_tokens;
  json["total_tokens"] = usage.prompt_tokens + usage.completion_tokens;
  json["prompt_tokens_details"]["cached_tokens"] = usage.cached_tokens;
  return json;
}

}  // namespace

// Buffers JSON text, and sends it whenever a list's items have filled the buffer.
class ReplyFormat::Writer {
 public:
  explicit Writer(Send send) : send_(std::move(send)) {}

  void text(std::string_view json) { buffer_ += json; }
  void value(const Json& json) { text(to_text(json)); }
  // Writes a non-empty object without its closing brace, so that more members can follow.
  void open(const Json& object) {
    value(object);
    buffer_.pop_back();
  }
  // Writes an object's member whose value is a list, calling `write_item` for each of `items`.
  template <class Items, class WriteItem>
  void list(std::string_view name, const Items& items, const WriteItem& write_item, bool is_first_member = false) {
    constexpr size_t kBufferBytes = 64 << 10;
    text(fmt::format(R"({}"{}":[)", is_first_member ? "" : ",", name));
    for (size_t at = 0; at < items.size() && is_wanted_; ++at) {
      if (at > 0) text(",");
      write_item(items[at]);
      if (buffer_.size() >= kBufferBytes) flush();
    }
    text("]");
  }
  void flush() {
    is_wanted_ = is_wanted_ && send_(buffer_);
    buffer_.clear();
  }

 private:
  Send send_;
  std::string buffer_;
  bool is_wanted_ = true;
};

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

ReplyFormat::ReplyFormat(const Query& query) : query_(query) {
  if (const auto& format = query.model.text->format) detokenizer_.emplace(format->tokenizer);
  const bool is_chat = query.route == Route::kChat;
  std::random_device random;
  head_["id"] = fmt::format("{}-{:08x}{:08x}{:08x}", is_chat ? "chatcmpl" : "cmpl", random(), random(), random());
  call_seed_ = uint64_t{random()} << 32 | random();
  head_["object"] = !is_chat ? "text_completion" : query.stream ? "chat.completion.chunk" : "chat.completion";
  head_["created"] = std::time(nullptr);
  head_["model"] = query.model.name;
}

std::string ReplyFormat::name_of(int32_t token) const {
  if (query_.names_tokens_by_id) return fmt::format("token_id:{}", token);
  return text::with_valid_utf8(detokenizer_->bytes_of(token));
}

void ReplyFormat::write_chat_logprobs(Writer& out, const ChoiceDelta& delta) const {
  const auto open_entry = [&](const infer::Scored& scored) {
    const std::string bytes = detokenizer_->bytes_of(scored.id);
    out.text(fmt::format(R"({{"token":{},"logprob":{},"bytes":[{}])", to_text(name_of(scored.id)),
                         to_text(finite(scored.logprob)),
                         fmt::join(std::vector<unsigned char>(bytes.begin(), bytes.end()), ",")));
  };
  const auto write_token = [&](const infer::Token& token) {
    open_entry(token.chosen);
    out.list("top_logprobs", token.likeliest, [&](const infer::Scored& scored) {
      open_entry(scored);
      out.text("}");
    });
    out.text("}");
  };
  out.text("{");
  out.list("content", delta.tokens, write_token, /*is_first_member=*/true);
  out.text("}");
}

void ReplyFormat::write_completion_logprobs(Writer& out, const ChoiceDelta& delta) const {
  out.text("{");
  out.list("text_offset", delta.offsets, [&](int64_t offset) { out.value(offset); }, /*is_first_member=*/true);
  out.list("tokens", delta.tokens, [&](const infer::Token& token) { out.value(name_of(token.chosen.id)); });
  out.list("token_logprobs", delta.tokens, [&](const infer::Token& token) {
    out.value(std::isnan(token.chosen.logprob) ? Json() : Json(finite(token.chosen.logprob)));
  });
  out.list("top_logprobs", delta.tokens, [&](const infer::Token& token) {
    if (std::isnan(token.chosen.logprob)) return out.value(nullptr);
    Json likeliest = Json::object();
    // Tokens that are partial characters all have the same name. emplace keeps the first, which is the likeliest.
    for (const infer::Scored& scored : token.likeliest) likeliest.emplace(name_of(scored.id), finite(scored.logprob));
    likeliest.emplace(name_of(token.chosen.id), finite(token.chosen.logprob));
    out.value(likeliest);
  });
  out.text("}");
}

Json ReplyFormat::message_of(const ChoiceDelta& delta) const {
  const auto& [reasoning, content, calls] = delta.parts;
  Json message;
  if (delta.is_first) message["role"] = "assistant";
  message["content"] = content.empty() && !calls.empty() ? Json() : Json(content);
  if (!reasoning.empty() || (!query_.stream && !query_.rules->syntax().reasoning_open.empty())) {
    // vLLM has used both names.
    for (const char* key : {"reasoning", "reasoning_content"})
      message[key] = reasoning.empty() ? Json() : Json(reasoning);
  }
  for (size_t index = 0; index < calls.size(); ++index) {
    Json call = {{"id", call_id(derive(derive(call_seed_, delta.index), index))},
                 {"type", "function"},
                 {"function", {{"name", calls[index].name}, {"arguments", calls[index].arguments}}}};
    if (query_.stream) call["index"] = index;
    message["tool_calls"].push_back(std::move(call));
  }
  return message;
}

void ReplyFormat::write_choice(Writer& out, const ChoiceDelta& delta) const {
  const bool is_chat = query_.route == Route::kChat;
  const infer::Request& request = query_.requests[delta.index];
  Json json;
  json["index"] = delta.index;
  if (is_chat) {
    json[query_.stream ? "delta" : "message"] = message_of(delta);
  } else {
    json["text"] = delta.parts.content;
  }
  json["finish_reason"] = nullptr;
  if (delta.finish != infer::Finish::kNotYet) {
    json["finish_reason"] = delta.finish == infer::Finish::kLength ? "length"
                            : delta.parts.calls.empty()            ? "stop"
                                                                   : "tool_calls";
    json["stop_reason"] = delta.stop_reason;
  }
  if (query_.returns_token_ids && delta.is_first && !is_chat) json["prompt_token_ids"] = request.prompt;
  out.open(json);
  if (query_.returns_token_ids && !delta.tokens.empty())
    out.list("token_ids", std::span(delta.tokens).subspan(delta.echoed_tokens),
             [&](const infer::Token& token) { out.value(token.chosen.id); });
  out.text(R"(,"logprobs":)");
  if (!request.logprobs || delta.tokens.empty()) {
    out.value(nullptr);
  } else if (is_chat) {
    write_chat_logprobs(out, delta);
  } else {
    write_completion_logprobs(out, delta);
  }
  out.text("}");
}

void ReplyFormat::write_reply(Writer& out, std::span<const ChoiceDelta> deltas,
                              const std::optional<Json>& usage) const {
  Json json = head_;
  if (query_.returns_token_ids && query_.route == Route::kChat && !deltas.empty() && deltas[0].is_first) {
    json["prompt_token_ids"] = query_.requests[0].prompt;
  }
  if (usage) json["usage"] = *usage;
  out.open(json);
  out.list("choices", deltas, [&](const ChoiceDelta& delta) { write_choice(out, delta); });
  out.text("}");
  out.flush();
}

void ReplyFormat::write_whole(std::span<const ChoiceDelta> choices, const Usage& usage, const Send& send) const {
  Writer out(send);
  write_reply(out, choices, std::make_optional<Json>(usage_json(usage)));
}

std::string ReplyFormat::event_of(std::span<const ChoiceDelta> deltas, const std::optional<Json>& usage) const {
  std::string data;
  Writer out([&](std::string_view bytes) {
    data += bytes;
    return true;
  });
  write_reply(out, deltas, usage);
  return event(data);
}

std::string ReplyFormat::events(std::vector<ChoiceDelta> deltas) const {
  std::optional<Json> usage;
  if (query_.streams_usage) usage.emplace();  // It is null in every event but the last.
  std::string text;
  const auto add = [&](const ChoiceDelta& delta) { text += event_of({&delta, 1}, usage); };
  for (ChoiceDelta& delta : deltas) {
    // The role is sent in an event of its own, because OpenAI's client counts the log-probabilities of a first event
    // twice.
    if (query_.route == Route::kChat && std::exchange(delta.is_first, false)) add({.index = delta.index});
    const bool has_text = !delta.parts.content.empty() || !delta.parts.reasoning.empty();
    if (has_text || delta.finish != infer::Finish::kNotYet || query_.reports_tokens()) add(delta);
  }
  return text;
}

std::string ReplyFormat::last_events(const Usage& usage) const {
  return (query_.streams_usage ? event_of({}, std::make_optional<Json>(usage_json(usage))) : "") + event("[DONE]");
}

}  // namespace graft::server
