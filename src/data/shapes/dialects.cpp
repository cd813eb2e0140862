#include "data/shapes/dialects.h"

#include "data/shapes/content_parts.h"
#include "data/shapes/tool_dialects.h"

namespace graft::data {
namespace {

std::string_view role_of(const std::string& speaker) {
  const std::string_view name = trimmed(speaker);
  if (is_one_of(name, {"user", "human"})) return "user";
  if (is_one_of(name, {"assistant", "gpt", "chatgpt", "model", "bot", "ai"})) return "assistant";
  if (is_one_of(name, {"system", "developer"})) return "system";
  if (is_one_of(name, {"tool", "function", "observation", "function_response", "tool_response", "ipython"})) {
    return "tool";
  }
  if (is_one_of(name, {"function_call", "tool_call"})) return "call";
  throw InputError("unknown speaker {:?}; use system, user (human), assistant (gpt) or tool", speaker);
}

bool is_content_key(std::string_view key) {
  return is_one_of(key, {"content", "value", "text", "parts", "message", "refusal"});
}

bool is_reasoning_key(std::string_view key) {
  return is_one_of(key, {text::kReasoningKey, "reasoning", "thinking", "thought", "think"});
}

// Keys of a turn that hold something that was said, and that no template reads. Any other key is taken for metadata.
bool is_unread_content_key(std::string_view key) {
  return is_content_key(key) || is_media_name(key) ||
         is_one_of(key, {"context", "document", "documents", "passage", "input", "output", "chosen", "rejected",
                         "train_detail", "tool_calls", "function_call", "tools", "functions"});
}

// Reads one turn that names its speaker.
class TurnReader {
 public:
  TurnReader(const Json& turn, const Field& speaker, const IgnoredColumns& ignored)
      : turn_(turn),
        ignored_(ignored),
        speaker_(&speaker),
        content_field_(find_value(turn, {"content", "value", "text", "parts", "message", "refusal"})),
        calls_field_(find_value(turn, {"tool_calls", "function_call"})),
        role_(role_of(text_of(speaker))) {
    if (role_ == "call") {  // ShareGPT gives a call a turn of its own.
      role_ = "assistant";
      if (calls_field_ == nullptr) calls_field_ = std::exchange(content_field_, nullptr);
    }
    if (content_field_ != nullptr && role_ == "tool" && !same_name(content_field_->first, "parts")) {
      content_.text = read_result(*content_field_);
    } else if (content_field_ != nullptr) {
      content_ = read_content(*content_field_, ignored);
    }
    if (calls_field_ != nullptr) {
      for (Json& call : read_calls(*calls_field_)) content_.calls.push_back(std::move(call));
    }
    if (content_field_ == nullptr && content_.calls.empty())
      throw InputError(R"("content" (or "value") is missing or null; correct or remove the row)");
  }

  void add_to(Conversation& conversation) && {
    Json message = object_for(turn_.size() + 2);
    append_member(message, "role", role_);
    append_member(message, "content", "");
    read_other_keys(message, conversation);
    if (role_ != "assistant" && (!content_.calls.empty() || !content_.reasoning.empty()))
      throw InputError("has tool calls or reasoning, which only an assistant turn can have");
    // Templates test whether these keys are there, so empty ones are left out.
    if (!content_.reasoning.empty()) message[text::kReasoningKey] = std::move(content_.reasoning);
    const bool has_calls = !content_.calls.empty();
    if (has_calls) message["tool_calls"] = std::move(content_.calls);
    read_mask(has_calls, conversation);

    const bool is_only_results = !content_.results.empty() && trimmed(content_.text).empty() && role_ != "assistant";
    for (Json& result : content_.results) conversation.chat.messages.push_back(std::move(result));
    message["content"] = std::move(content_.text);
    if (!is_only_results) conversation.chat.messages.push_back(std::move(message));
  }

 private:
  void read_other_keys(Json& message, Conversation& conversation) {
    for (const Field& field : turn_.get_ref<const Json::object_t&>()) {
      const std::string_view key = trimmed(field.first);
      if (&field == speaker_ || &field == content_field_ || &field == calls_field_ || field.second.is_null() ||
          is_training_mark(key) || ignored_.names(key)) {
        continue;
      }
      if (is_reasoning_key(key)) {
        add_reasoning(field);
      } else if (is_one_of(key, {"tools", "functions"}) && conversation.chat.tools.is_null()) {
        conversation.set_tools(field);  // Phi-4 and OLMo keep the tools in the system turn.
      } else if (!is_unread_content_key(key)) {
        message.emplace(field.first, Json(field.second));
      } else if (!is_empty(field.second) && field.second != content_.text && !ignored_.allows_all()) {
        throw UnreadPart("{:?} would be left out; move it into the turn's content, or leave it out with {}",
                         field.first, ignored_.option_with({field.first}));
      }
    }
  }

  void add_reasoning(const Field& field) {
    if (is_empty(field.second) || field.second.is_boolean() || ignored_.names(text::kReasoningKey)) return;
    const std::string text = text_of(field);
    // Some servers' logs have the reasoning under two keys, or in the content as well.
    const auto has_it = [&](const std::string& other) { return other.find(trimmed(text)) != std::string::npos; };
    if (has_it(content_.reasoning) || (has_it(content_.text) && content_.text.find("</think>") != std::string::npos))
      return;
    content_.reasoning += (content_.reasoning.empty() ? "" : "\n\n") + text;
  }

  void read_mask(bool has_calls, Conversation& conversation) {
    const std::optional<bool> mark = read_training_mark(turn_, ignored_);
    if (role_ != "assistant") {
      if (mark != true) return;
      for (const Field& field : turn_.get_ref<const Json::object_t&>()) {
        // "masked": false is torchtune's default for every turn, and asks for nothing.
        if (is_training_mark(field.first) && !same_name(field.first, "masked") && !ignored_.names(field.first))
          conversation.trained_prompt_mark = field.first;
      }
      return;
    }
    const auto trained_parts = std::ranges::count(content_.parts, true, &text::AnswerMask::Part::trained);
    text::AnswerMask mask{mark.value_or(true) && (trained_parts > 0 || content_.parts.empty() || has_calls)};
    if (trained_parts < std::ssize(content_.parts)) mask.parts = std::move(content_.parts);
    conversation.masks.push_back(std::move(mask));
  }

  const Json& turn_;
  const IgnoredColumns& ignored_;
  const Field* speaker_;
  const Field* content_field_;
  const Field* calls_field_;
  std::string_view role_;
  Content content_;
};

// A round is ["question", "answer"], or an object such as {"human": ..., "assistant": ...}.
void add_round(const Json& round, const IgnoredColumns& ignored, Conversation& conversation) {
  if (round.is_array() && round.size() == 2) {
    conversation.add_turn("user", text_of({"the prompt", round[0]}));
    conversation.add_turn("assistant", text_of({"the answer", round[1]}));
    return;
  }
  if (!round.is_object()) throw InputError("is {}, but must be an object with a role and content", describe(round));
  const Field* system = find_value(round, {"system"});
  const Field* prompt = find_value(round, {"human", "user", "input", "question", "prompt", "query"});
  const Field* answer = find_value(round, {"assistant", "gpt", "bot", "output", "answer", "response"});
  if (prompt == nullptr || answer == nullptr) throw InputError(R"(has no "role" or "from")");
  if (system != nullptr && !is_empty(system->second)) conversation.add_turn("system", text_of(*system));
  conversation.add_turn("user", text_of(*prompt));
  Json reply = {{"role", "assistant"}, {"content", answer->second}};  // It takes the round's marks and reasoning.
  for (const Field& field : round.get_ref<const Json::object_t&>()) {
    if (&field != system && &field != prompt && &field != answer) reply.emplace(field.first, Json(field.second));
  }
  TurnReader(reply, *find_field(reply, "role"), ignored).add_to(conversation);
}

void add_turn_or_round(const Json& entry, const IgnoredColumns& ignored, Conversation& conversation) {
  const Field* speaker = entry.is_object() ? find_value(entry, {"role", "from", "speaker"}) : nullptr;
  if (speaker == nullptr) return add_round(entry, ignored, conversation);
  TurnReader(entry, *speaker, ignored).add_to(conversation);
}

}  // namespace

void Conversation::add_turn(std::string_view role, std::string content) {
  Json message = object_for(2);
  append_member(message, "role", role);
  append_member(message, "content", std::move(content));
  chat.messages.push_back(std::move(message));
  if (role == "assistant") masks.emplace_back();
}

void Conversation::add_turns(const Field& turns, const IgnoredColumns& ignored) {
  const bool is_packed = turns.second.is_string() && trimmed(text_of(turns)).starts_with('[');
  const Json own_list = is_packed ? unpacked(turns) : turns.second.is_object() ? Json::array({turns.second}) : Json();
  const Json& list = own_list.is_null() ? turns.second : own_list;
  if (!list.is_array()) throw InputError("{:?} is {}, but must be a list of turns", turns.first, describe(list));
  if (list.empty()) throw InputError("{:?} has no turns; correct or remove the row", turns.first);
  for (size_t index = 0; index < list.size(); ++index) {
    try {
      add_turn_or_round(list[index], ignored, *this);
    } catch (const UnreadPart& error) {
      throw UnreadPart("{:?} turn {}: {}", turns.first, index + 1, error.what());
    } catch (const InputError& error) {
      throw InputError("{:?} turn {}: {}", turns.first, index + 1, error.what());
    }
  }
}

void Conversation::set_tools(const Field& tools) {
  for (Json& tool : read_tools(tools)) {
    if (std::find(chat.tools.begin(), chat.tools.end(), tool) == chat.tools.end())
      chat.tools.push_back(std::move(tool));
  }
}

void Conversation::add_arguments(const Field& field) {
  const Json arguments = unpacked(field);
  if (!arguments.is_object()) throw InputError("{:?} is {}, but must be an object", field.first, describe(arguments));
  for (const Field& argument : arguments.get_ref<const Json::object_t&>()) {
    if (argument.first == "tools") {
      set_tools(argument);
    } else if (!argument.second.is_null()) {
      chat.arguments[argument.first] = argument.second;
    }
  }
}

}  // namespace graft::data
