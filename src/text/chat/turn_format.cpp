#include "text/chat/turn_format.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

using Ids = std::vector<int32_t>;

// The samples' words, which no template writes by itself.
constexpr const char* kQuestion = "Sample question";
constexpr const char* kAnswer = "Sample answer";
constexpr const char* kFollowUp = "Sample follow-up";
constexpr const char* kLastAnswer = "Sample last answer";
constexpr const char* kRules = "Sample rules";
constexpr const char* kThought = "Sample thought";
constexpr const char* kArgument = "Sample argument";
constexpr const char* kResult = "Sample result";

Json sample_turn(const char* role, const char* content) { return {{"role", role}, {"content", content}}; }

Json sample_calls(size_t count, const char* id = nullptr) {
  Json call = {{"type", "function"}, {"function", {{"name", "look"}, {"arguments", {{"query", kArgument}}}}}};
  if (id != nullptr) call["id"] = id;
  Json message = sample_turn("assistant", "");
  message["tool_calls"] = Json(count, call);
  return message;
}

Json sample_result(const char* id = nullptr) {
  Json message = sample_turn("tool", kResult);
  if (id != nullptr) message["tool_call_id"] = id;
  return message;
}

Json sample_tools() {
  return parse_json(R"([{"type": "function", "function": {"name": "look", "description": "Looks it up.", "parameters":
      {"type": "object", "properties": {"query": {"type": "string", "description": "What."}}, "required": ["query"]}}}])",
                    "sample tools");
}

bool mentions(std::string_view text, std::string_view word) { return text.find(word) != std::string_view::npos; }

// What stands between the last `from` and the next `to`. An empty `to` is the end of the text.
std::string_view between(std::string_view text, std::string_view from, std::string_view to = {}) {
  const size_t found = text.rfind(from);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + from.size());
  return to.empty() ? text : text.substr(0, text.find(to));
}

// Renders sample chats in the style that has been learned so far.
struct Sampler {
  // The chat of the question and `turns`. It is empty if the template refuses it.
  std::string render(const std::vector<Json>& turns, bool add_generation_prompt = false) const {
    Chat chat{.arguments = arguments};
    if (with_system) chat.messages.push_back(sample_turn("system", kRules));
    chat.messages.push_back(sample_turn("user", kQuestion));
    for (const Json& turn : turns) chat.messages.push_back(turn);
    if (with_tools || (!turns.empty() && turns[0].contains("tool_calls"))) chat.tools = sample_tools();
    chat = restyled(std::move(chat), style);
    try {
      return renderer->render(Conversation(chat), chat.messages.size(), add_generation_prompt).text.release();
    } catch (const InputError&) {
      return {};
    }
  }
  std::string prompt() const { return render({}, true); }

  const Renderer* renderer = nullptr;
  MessageStyle style;
  bool with_tools = false;
  bool with_system = false;
  Json arguments;
};

// Some templates insist on tools, on a system turn, or on content that is a list of parts.
std::optional<Sampler> working_sampler(const Renderer& renderer, bool for_tools) {
  for (const Sampler& sampler : {Sampler{.renderer = &renderer, .with_tools = for_tools},
                                 Sampler{.renderer = &renderer, .with_tools = !for_tools},
                                 Sampler{.renderer = &renderer, .with_tools = for_tools, .with_system = true},
                                 Sampler{&renderer, {.content_as_parts = true}, for_tools}}) {
    if (mentions(sampler.render({sample_turn("assistant", kAnswer)}), kAnswer)) return sampler;
  }
  return std::nullopt;
}

void learn_call_style(Sampler& sampler) {
  MessageStyle& style = sampler.style;
  const auto exchange = [&](const char* id) { return sampler.render({sample_calls(1, id), sample_result(id)}, true); };
  constexpr const char* kStrictId = "abcdefghi";
  for (const bool null_content : {false, true}) {
    for (const bool as_text : {false, true}) {
      style.arguments_as_text = as_text;
      style.calls_need_null_content = null_content;
      const std::string text = exchange(kStrictId);
      if (!mentions(text, kArgument)) continue;
      if (exchange("call_1").empty()) {
        style.call_ids = MessageStyle::CallIds::kNineCharacters;
      } else if (exchange(nullptr) != text) {
        style.call_ids = MessageStyle::CallIds::kRequired;
      }
      return;
    }
  }
  style.arguments_as_text = style.calls_need_null_content = false;  // The template writes no calls.
}

Json with_thought(Json message) {
  message[kReasoningKey] = kThought;
  return message;
}

void learn_reasoning_key(Sampler& sampler) {
  for (const char* key : {kReasoningKey, "thinking", "reasoning"}) {
    sampler.style.reasoning_key = key;
    for (const Json& turn : {sample_turn("assistant", kAnswer), sample_calls(1)}) {
      if (mentions(sampler.render({with_thought(turn)}), kThought)) return;
    }
  }
  sampler.style.reasoning_key = kReasoningKey;
}

std::string learn_reasoning_switch(Sampler sampler, const std::optional<ReasoningMarkers>& markers) {
  const auto is_off = [&] { return block_at_end_of(sampler.prompt(), markers) == ReasoningBlock::kClosed; };
  if (!is_off()) return {};
  for (const char* name : {"enable_thinking", "thinking"}) {
    sampler.arguments = {{name, true}};
    if (!is_off()) return name;
  }
  return {};
}

// Finds the tokens that end an answer. Generation stops at the first of them, so none may occur inside one.
class EndTokenFinder {
 public:
  EndTokenFinder(const Sampler& sampler, const Tokenizer& tokenizer, Ids model_stops)
      : sampler_(sampler), tokenizer_(tokenizer), model_stops_(std::move(model_stops)) {
    const std::string reasoned = sampler.render({with_thought(sample_turn("assistant", kAnswer))});
    const std::string calls = sampler.render({sample_calls(2)});
    Ids inside = added_tokens_in(between(reasoned, kThought, kAnswer));
    if (const size_t first = calls.find(kArgument); first != std::string::npos) {
      const std::string between_calls = calls.substr(first, calls.rfind(kArgument) - first);
      std::ranges::copy(added_tokens_in(between_calls), std::back_inserter(inside));
    }
    std::erase_if(inside, [&](int32_t id) { return is_model_stop(id); });
    inside_answers_ = std::move(inside);
  }

  std::optional<int32_t> end_of_answer() const {
    const std::string chat = sampler_.render(
        {sample_turn("assistant", kAnswer), sample_turn("user", kFollowUp), sample_turn("assistant", kLastAnswer)});
    const Ids after_earlier = added_tokens_in(between(chat, kAnswer, kFollowUp));
    const Ids after_last = added_tokens_in(between(chat, kLastAnswer));
    // Tokens that follow the last answer alone may instead end the whole chat, as Phi-3's EOS does.
    const std::span after_both(after_last.begin(), std::ranges::mismatch(after_last, after_earlier).in1);
    const auto is_stop = [&](int32_t id) { return is_model_stop(id); };
    const auto is_special = [&](int32_t id) { return tokenizer_.is_special(id); };
    if (const auto stop = first_that(after_both, is_stop)) return stop;
    if (const auto special = first_that(after_both, is_special)) return special;
    if (!after_both.empty()) return after_both.back();  // A token that a user added is not marked special.
    if (const auto special = first_that(after_last, is_special)) return special;

    // Nothing follows the last answer. What follows an earlier one may end it, or may open the next turn.
    const std::optional<int32_t> next = first_that(after_earlier, is_special);
    const Ids openings = added_tokens_in(std::string_view(chat).substr(0, chat.find(kQuestion)));
    const bool opens_turns = next && !openings.empty() && (*next == openings.front() || *next == openings.back());
    return opens_turns && !is_model_stop(*next) ? std::nullopt : next;
  }

  std::optional<int32_t> end_of_calls(std::optional<int32_t> of_answer) const {
    const Ids after_calls = added_tokens_in(between(sampler_.render({sample_calls(1)}), kArgument));
    if (first_that(after_calls, [&](int32_t id) { return id == of_answer || is_model_stop(id); })) return std::nullopt;
    if (!after_calls.empty() && tokenizer_.is_special(after_calls.back())) return after_calls.back();
    // GLM stops at the token that opens the result.
    const std::string answered = sampler_.render({sample_calls(1), sample_result()}, true);
    return first_that(added_tokens_in(between(answered, kArgument, kResult)),
                      [&](int32_t id) { return is_model_stop(id); });
  }

 private:
  template <class Predicate>
  static std::optional<int32_t> first_that(std::span<const int32_t> ids, Predicate holds) {
    const auto found = std::ranges::find_if(ids, holds);
    return found == ids.end() ? std::nullopt : std::optional(*found);
  }

  bool is_model_stop(int32_t id) const { return std::ranges::count(model_stops_, id) > 0; }

  // Leaves out white space, the unknown token, and the tokens that occur inside answers.
  Ids added_tokens_in(std::string_view text) const {
    Ids ids = tokenizer_.encode(text, Tokenizer::Specials::kNone).ids;
    std::erase_if(ids, [&](int32_t id) {
      if (!tokenizer_.is_added(id) || std::ranges::count(inside_answers_, id) > 0) return true;
      const std::string token = tokenizer_.decode({id});
      return jinja::is_blank(token) || !mentions(text, token);
    });
    return ids;
  }

  const Sampler& sampler_;
  const Tokenizer& tokenizer_;
  Ids model_stops_;
  Ids inside_answers_;
};

}  // namespace

TurnFormat learn_turn_format(const Renderer& renderer, std::string_view source, bool for_tools,
                             const Tokenizer& tokenizer, const std::vector<int32_t>& model_stops) {
  TurnFormat format{.reasoning = reasoning_markers_in(source)};
  const auto add_stop = [&](std::optional<int32_t> id) -> std::optional<StopToken> {
    if (!id || *id < 0 || *id >= tokenizer.size() || !tokenizer.is_added(*id)) return std::nullopt;
    return format.stops.emplace_back(StopToken{*id, tokenizer.decode({*id})});
  };
  for (const int32_t id : model_stops) add_stop(id);

  std::optional<Sampler> sampler = working_sampler(renderer, for_tools);
  if (!sampler) return format;  // The template may still take other chats than the samples.
  Sampler instructed = *sampler;
  instructed.with_system = true;
  sampler->style.system_opens_user_turn = !mentions(instructed.prompt(), kRules);
  learn_call_style(*sampler);
  learn_reasoning_key(*sampler);
  format.style = sampler->style;
  format.reasoning_switch = learn_reasoning_switch(*sampler, format.reasoning);

  const EndTokenFinder finder(*sampler, tokenizer, model_stops);
  const std::optional<int32_t> end_of_answer = finder.end_of_answer();
  format.end_of_answer = add_stop(end_of_answer);
  format.end_of_calls = add_stop(finder.end_of_calls(end_of_answer));
  return format;
}

}  // namespace graft::text
