#include "text/chat/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

using jinja::Value;
using Kind = ChatPart::Kind;

Value to_value(const Json& json, jinja::Origin origin, int& depth) {
  const jinja::DepthGuard guard(depth, jinja::kMaxNesting);
  if (json.is_string()) return Value(jinja::Text(json.get_ref<const std::string&>(), origin));
  if (json.is_array()) {
    jinja::Items items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(to_value(item, origin, depth));
    return Value(std::move(items));
  }
  if (json.is_object()) {
    jinja::Entries entries;
    entries.reserve(json.size());
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(Value(jinja::Text(key, origin)), to_value(value, origin, depth));
    }
    return Value(std::move(entries));
  }
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
    throw InputError("the integer {} does not fit in 64 bits; write it as a string", json.get<uint64_t>());
  }
  return json.is_number() ? Value::integer(json.get<int64_t>()) : Value::none();
}

// A string is counted exactly, and so is a list of one text part. Any other non-empty value counts as one byte.
size_t visible_bytes_of(const Json& json) {
  if (json.is_string()) return count_visible_bytes(json.get_ref<const std::string&>());
  if (json.is_array() && json.size() == 1 && json[0].contains("text") && json[0]["text"].is_string())
    return visible_bytes_of(json[0]["text"]);
  return json.empty() ? 0 : 1;
}

Kind kind_of_key(std::string_view key) {
  if (key == "content") return Kind::kContent;
  return key == kReasoningKey || key == "thinking" || key == "reasoning" ? Kind::kReasoning : Kind::kOther;
}

}  // namespace

size_t count_visible_bytes(std::string_view text) {
  // Templates also trim non-ASCII spaces, so the ends are trimmed first. Inside, only ASCII spaces are left out.
  const std::string_view inner = jinja::without_trailing_space(text.substr(jinja::skip_space(text)));
  return std::ranges::count_if(inner, [](char byte) { return static_cast<unsigned char>(byte) > ' '; });
}

Value to_template_value(const Json& json, jinja::Origin origin) {
  int depth = 0;
  return to_value(json, origin, depth);
}

Conversation::Conversation(const Chat& chat) {
  if (!chat.messages.is_array() || chat.messages.empty())
    throw InputError("a chat needs a list of one or more messages");
  if (!chat.tools.is_array() && !chat.tools.is_null()) throw InputError("a chat's tools must be a list");
  if (!chat.arguments.is_object() && !chat.arguments.is_null())
    throw InputError("a chat template's arguments must be an object");
  parts_.reserve(chat.messages.size() + 1);
  tools_ = add_part(chat.tools, Kind::kTools, ChatPart::kNoMessage);
  for (auto argument = chat.arguments.begin(); argument != chat.arguments.end(); ++argument) {
    const Kind kind = argument.key() == "documents" ? Kind::kDocuments : Kind::kOther;
    arguments_.emplace_back(argument.key(), add_part(*argument, kind, ChatPart::kNoMessage));
  }
  messages_.reserve(chat.messages.size());
  for (const Json& message : chat.messages) add_message(message);
}

Conversation Conversation::ending_in(size_t index, const Json& message) const {
  Conversation shorter = *this;
  shorter.messages_.resize(index);
  std::erase_if(shorter.parts_,
                [&](const ChatPart& part) { return part.message != ChatPart::kNoMessage && part.message >= index; });
  shorter.add_message(message);
  return shorter;
}

Value Conversation::add_part(const Json& json, Kind kind, size_t message) {
  Value value = to_template_value(json, static_cast<jinja::Origin>(parts_.size()));
  parts_.push_back({kind, message, kind == Kind::kOther ? 0 : visible_bytes_of(json)});
  return value;
}

void Conversation::add_message(const Json& message) {
  const size_t index = messages_.size();
  if (!message.is_object()) throw InputError("message {} must be an object with a role and content", index + 1);
  jinja::Entries entries;
  entries.reserve(message.size());
  for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
    if (key == "role" && value.is_string()) {  // A role is part of the turn's header, so it gets no origin.
      entries.emplace_back(Value::string(key), Value::string(value.get_ref<const std::string&>()));
      // Each call is a part of its own, because some templates write only the first.
    } else if (key == "tool_calls" && value.is_array()) {
      jinja::Items calls;
      for (const Json& call : value) calls.push_back(add_part(call, Kind::kToolCall, index));
      entries.emplace_back(Value::string(key), Value(std::move(calls)));
    } else {
      entries.emplace_back(Value::string(key), add_part(value, kind_of_key(key), index));
    }
  }
  messages_.emplace_back(std::move(entries));
}

jinja::Rendering Renderer::render(const Conversation& conversation, size_t count, bool add_generation_prompt) const {
  constexpr size_t kUsualVariables = 16;
  std::vector<jinja::Variable> variables;
  variables.reserve(tokens_.size() + conversation.arguments_.size() + kUsualVariables);
  // If two variables have the same name, the later one wins.
  for (const auto& [name, token] : tokens_) variables.push_back({name, token});
  variables.push_back({"documents", Value::none()});
  for (const auto& [name, value] : conversation.arguments_) variables.push_back({name, value});
  const auto first = conversation.messages_.begin();
  variables.push_back({"add_generation_prompt", Value::boolean(add_generation_prompt)});
  variables.push_back({"tools", conversation.tools_});
  variables.push_back({"messages", Value(jinja::Items(first, first + static_cast<ptrdiff_t>(count)))});
  return template_.render(std::move(variables));
}

std::string_view text_after_inputs(const jinja::Text& text) {
  return text.view().substr(text.runs().empty() ? 0 : text.runs().back().end);
}

}  // namespace graft::text
