#include "text/chat/conversation.h"

#include "base/error.h"
#include "text/chat/chat_template.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

using jinja::Value;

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

bool has_substance(const Json& json) {
  return json.is_string() ? !jinja::is_blank(json.get_ref<const std::string&>()) : !json.empty();
}

}  // namespace

Conversation::Conversation(const Chat& chat) {
  if (!chat.messages.is_array() || chat.messages.empty())
    throw InputError("a chat needs a list of one or more messages");
  if (!chat.tools.is_array() && !chat.tools.is_null()) throw InputError("a chat's tools must be a list");
  int depth = 0;
  tools = to_value(chat.tools, kToolsOrigin, depth);
  messages.reserve(chat.messages.size());
  turns.reserve(chat.messages.size());
  for (const Json& message : chat.messages) {
    const size_t index = messages.size();
    if (!message.is_object()) throw InputError("message {} must be an object with a role and content", index + 1);
    Turn& turn = turns.emplace_back();
    jinja::Entries entries;
    entries.reserve(message.size());
    for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
      if (key == "role" && value.is_string()) {  // A role is part of the turn's header, so it gets no origin.
        const auto& role = value.get_ref<const std::string&>();
        turn.by_assistant = role == "assistant";
        entries.emplace_back(Value::string(key), Value::string(role));
        continue;
      }
      if (key == "content") turn.has_content = has_substance(value);
      if (key == "tool_calls") turn.has_tool_calls = has_substance(value);
      entries.emplace_back(Value::string(key), to_value(value, origin_of(index, key == "tool_calls"), depth));
    }
    messages.emplace_back(std::move(entries));
  }
}

jinja::Rendering Renderer::render(const Conversation& conversation, size_t count, bool add_generation_prompt) const {
  constexpr size_t kUsualVariables = 16;
  std::vector<jinja::Variable> variables;
  variables.reserve(tokens_.size() + kUsualVariables);
  for (const auto& [name, token] : tokens_) variables.push_back({name, token});
  const auto first = conversation.messages.begin();
  variables.push_back({"documents", Value::none()});
  variables.push_back({"add_generation_prompt", Value::boolean(add_generation_prompt)});
  variables.push_back({"tools", conversation.tools});
  variables.push_back({"messages", Value(jinja::Items(first, first + static_cast<ptrdiff_t>(count)))});
  return template_.render(std::move(variables));
}

}  // namespace graft::text
