#include "data/dialects.h"

#include "data/rows.h"

namespace graft::data {
namespace {

// Tables often hold nested values as JSON strings.
Json unpacked(const Field& field) {
  if (!field.second.is_string()) return field.second;
  return parse_embedded_json(field.second.get_ref<const std::string&>(), fmt::format("{:?}", field.first));
}

Json as_list(Json value) { return value.is_array() ? std::move(value) : Json::array({std::move(value)}); }

bool is_blank(const Json& value) { return value.is_string() && trimmed(value.get_ref<const std::string&>()).empty(); }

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

std::string text_of_part(const Json& part) {
  if (part.is_string()) return part.get<std::string>();
  if (!part.is_object()) throw InputError("a part of the content is {}, but must be text", describe(part));
  const Field* type = find_value(part, {"type"});
  if (type != nullptr && !is_one_of(text_of(*type), {"text", "input_text", "output_text"})) {
    throw InputError("content of type {:?} is not supported; only text can be trained on", text_of(*type));
  }
  const Field* text = find_value(part, {"text", "content", "value"});
  if (text == nullptr) throw InputError("a part of the content has no \"text\"; only text can be trained on");
  return text_of(*text);
}

std::string content_of(const Field& content, std::string_view role) {
  const Json& value = content.second;
  const auto is_part = [](const Json& item) { return item.is_object() && item.contains("type"); };
  const bool has_parts = value.is_array() && !value.empty() && std::all_of(value.begin(), value.end(), is_part);
  if (role == "tool" && value.is_structured() && !has_parts) return value.dump();
  if (value.is_object()) return text_of_part(value);
  if (!value.is_array()) return text_of(content);
  std::string text;
  for (const Json& part : value) text += text_of_part(part);
  return text;
}

// Templates serialise the arguments themselves, so a JSON string would come out encoded twice.
Json arguments_of(const Json& function) {
  const Field* field = find_value(function, {"arguments", "parameters", "args"});
  if (field == nullptr || is_blank(field->second)) return Json::object();
  Json arguments = unpacked(*field);
  if (arguments.is_string()) arguments = unpacked({field->first, arguments});
  if (arguments.is_object()) return arguments;
  throw InputError("{:?} is {}, but must be an object or an object as a JSON string", field->first,
                   describe(arguments));
}

Json calls_of(const Field& field) {
  Json calls = Json::array();
  if (is_blank(field.second)) return calls;
  for (const Json& entry : as_list(unpacked(field))) {
    const Json& function = function_of(entry, "a tool call");
    Json call = object_for(3);
    if (const Field* id = find_value(entry, {"id"})) call["id"] = id->second;
    call["type"] = "function";
    call["function"]["name"] = function["name"];
    call["function"]["arguments"] = arguments_of(function);
    calls.push_back(std::move(call));
  }
  return calls;
}

// OpenAI's "weight", which is 0 for an answer that is only context.
bool is_trained(const Json& turn) {
  const Field* field = find_value(turn, {"weight"});
  if (field == nullptr) return true;
  const Json& weight = field->second;
  if (weight.is_boolean()) return weight.get<bool>();
  if (weight != 0 && weight != 1) throw InputError("{:?} is {}, but must be 0 or 1", field->first, weight.dump());
  return weight == 1;
}

Json message_of(const Json& turn) {
  if (!turn.is_object()) throw InputError("is {}, but must be an object with a role and content", describe(turn));
  const Field* speaker = find_value(turn, {"role", "from", "speaker"});
  if (speaker == nullptr) throw InputError(R"(has no "role" or "from")");
  const Field* content = find_value(turn, {"content", "value", "text"});
  const Field* calls = find_value(turn, {"tool_calls", "function_call"});
  std::string_view role = role_of(text_of(*speaker));
  if (role == "call") {  // ShareGPT gives a call a turn of its own.
    role = "assistant";
    if (calls == nullptr) calls = std::exchange(content, nullptr);
  }

  Json message = object_for(turn.size() + 2);
  message["role"] = role;
  message["content"] = content != nullptr ? content_of(*content, role) : "";
  // Templates test whether the key is there, so an empty list is left out.
  if (Json list = calls != nullptr ? calls_of(*calls) : Json(); !list.empty()) {
    if (role != "assistant") throw InputError("has tool calls, which only an assistant turn can have");
    message["tool_calls"] = std::move(list);
  } else if (content == nullptr) {
    throw InputError(R"("content" (or "value") is missing or null; correct or remove the row)");
  }
  for (const Field& other : turn.get_ref<const Json::object_t&>()) {
    if (&other == speaker || &other == content || &other == calls || other.second.is_null()) continue;
    if (!same_name(other.first, "weight")) message.emplace(other.first, Json(other.second));
  }
  return message;
}

}  // namespace

const Json& function_of(const Json& entry, std::string_view what) {
  if (!entry.is_object()) throw InputError("{} is {}, but must be an object", what, describe(entry));
  const Field* inner = find_value(entry, {"function"});
  const Json& function = inner != nullptr && inner->second.is_object() ? inner->second : entry;
  if (!function.contains("name") || !function["name"].is_string()) throw InputError("{} has no \"name\"", what);
  return function;
}

void Conversation::add_turn(std::string_view role, std::string content) {
  Json message = object_for(2);
  append_member(message, "role", role);
  append_member(message, "content", std::move(content));
  chat.messages.push_back(std::move(message));
  if (role == "assistant") trained.push_back(true);
}

void Conversation::add_turns(const Field& turns) {
  const bool is_packed = turns.second.is_string() && trimmed(text_of(turns)).starts_with('[');
  const Json parsed = is_packed ? unpacked(turns) : Json();
  const Json& list = is_packed ? parsed : turns.second;
  if (!list.is_array()) throw InputError("{:?} is {}, but must be a list of turns", turns.first, describe(list));
  if (list.empty()) throw InputError("{:?} has no turns; correct or remove the row", turns.first);
  for (size_t index = 0; index < list.size(); ++index) {
    try {
      chat.messages.push_back(message_of(list[index]));
      if (chat.messages.back()["role"] == "assistant") trained.push_back(is_trained(list[index]));
    } catch (const InputError& error) {
      throw InputError("{:?} turn {}: {}", turns.first, index + 1, error.what());
    }
  }
}

void Conversation::set_tools(const Field& tools) {
  if (is_blank(tools.second)) return;
  const Json list = unpacked(tools);
  if (list.is_null()) return;
  for (const Json& tool : as_list(list)) {
    const Json& function = function_of(tool, fmt::format("an entry of {:?}", tools.first));
    chat.tools.push_back(&function == &tool ? Json{{"type", "function"}, {"function", function}} : tool);
  }
}

}  // namespace graft::data
