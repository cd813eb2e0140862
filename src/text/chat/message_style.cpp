#include "text/chat/message_style.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace graft::text {
namespace {

constexpr size_t kStrictIdLength = 9;

bool has_text_in_role(const Json& message, std::string_view role) {
  return has_role(message, role) && message.value("content", Json()).is_string();
}

Json with_system_in_user_turns(Json messages) {
  Json merged = Json::array();
  for (Json& message : messages) {
    while (has_text_in_role(message, "user") && !merged.empty() && has_text_in_role(merged.back(), "system")) {
      const auto& system = merged.back()["content"].get_ref<const std::string&>();
      if (!system.empty()) message["content"] = system + "\n\n" + message["content"].get<std::string>();
      merged.erase(merged.size() - 1);
    }
    merged.push_back(std::move(message));
  }
  return merged;
}

// Gives a new id to each tool call that has none that the template accepts. A tool result answers the call whose id it
// names, or else the first call that is still unanswered.
void supply_call_ids(Json& messages, MessageStyle::CallIds rule) {
  const auto is_usable = [&](const Json& id) {
    return id.is_string() && (rule != MessageStyle::CallIds::kNineCharacters ||
                              id.get_ref<const std::string&>().size() == kStrictIdLength);
  };
  struct Call {
    Json given_id, id;
  };
  std::vector<Call> unanswered;
  int count = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      unanswered.clear();
      for (Json& call : message["tool_calls"]) {
        const Json given = call.value("id", Json());
        ++count;
        if (!is_usable(given)) call["id"] = fmt::format("call{:05}", count);
        unanswered.push_back({given, call["id"]});
      }
    } else if (has_role(message, "tool") && !unanswered.empty()) {
      auto answered = std::ranges::find(unanswered, message.value("tool_call_id", Json()), &Call::given_id);
      if (answered == unanswered.end()) answered = unanswered.begin();
      message["tool_call_id"] = answered->id;
      if (unanswered.size() > 1) unanswered.erase(answered);
    }
  }
}

}  // namespace

std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (auto item = value.begin(); item != value.end(); ++item)
    items.push_back((value.is_object() ? Json(item.key()).dump() + ": " : "") + spaced_json(*item));
  const std::string inner = fmt::to_string(fmt::join(items, ", "));
  return value.is_object() ? "{" + inner + "}" : "[" + inner + "]";
}

Json restyled_message(Json message, const MessageStyle& style) {
  if (!message.is_object()) return message;
  if (style.reasoning_key != kReasoningKey && message.contains(kReasoningKey)) {
    Json reasoning = std::move(message[kReasoningKey]);
    message.erase(kReasoningKey);
    message[style.reasoning_key] = std::move(reasoning);
  }
  if (const auto calls = message.find("tool_calls"); calls != message.end()) {
    for (Json& call : *calls) {
      Json& arguments = call["function"]["arguments"];
      if (style.arguments_as_text && !arguments.is_string()) arguments = spaced_json(arguments);
    }
    if (style.calls_need_null_content && message["content"].is_string() && !holds_text(message["content"]))
      message["content"] = nullptr;
  }
  if (style.content_as_parts && message["content"].is_string())
    message["content"] = Json::array({{{"type", "text"}, {"text", std::move(message["content"])}}});
  return message;
}

Chat restyled(Chat chat, const MessageStyle& style) {
  if (!chat.messages.is_array()) return chat;
  if (style.system_opens_user_turn) chat.messages = with_system_in_user_turns(std::move(chat.messages));
  if (style.call_ids != MessageStyle::CallIds::kOptional) supply_call_ids(chat.messages, style.call_ids);
  for (Json& message : chat.messages) message = restyled_message(std::move(message), style);
  return chat;
}

}  // namespace graft::text
