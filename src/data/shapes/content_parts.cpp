#include "data/shapes/content_parts.h"

#include "data/shapes/tool_dialects.h"

namespace graft::data {
namespace {

bool is_text_part(const Json& part) {
  return part.is_object() &&
         (part.contains("type") ? part["type"] == "text" : part.size() == 1 && part.contains("text"));
}

// Reasoning is text, a list of text parts, or an object that wraps either.
std::string reasoning_in(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  std::string text;
  if (value.is_array()) {
    for (const Json& part : value) text += reasoning_in(part);
    return text;
  }
  const Field* inner = value.is_object() ? find_value(value, {"reasoningContent", "reasoningText", "thinking",
                                                              "reasoning", "text", "content", "value", "summary"})
                                         : nullptr;
  if (inner == nullptr) throw InputError("a part of the content is reasoning, but has no text");
  return reasoning_in(inner->second);
}

Json result_message(const Json& result) {
  if (!result.is_object()) throw InputError("a tool's result is {}, but must be an object", describe(result));
  const Field* content = find_value(result, {"content", "response", "value"});
  Json message = {{"role", "tool"}, {"content", content != nullptr ? read_result(*content) : ""}};
  if (const Field* id = find_value(result, {"tool_use_id", "toolUseId", "id"})) message["tool_call_id"] = id->second;
  if (const Field* name = find_value(result, {"name"})) message["name"] = name->second;
  return message;
}

// Returns false if the part is no tool call and no result.
bool add_tool_part(const Json& part, std::string_view type, Content& content) {
  const Field* call = find_value(part, {"toolUse", "functionCall", "function_call"});
  if (call != nullptr || is_one_of(type, {"tool_use", "tool_call"})) {
    if (call == nullptr) call = find_value(part, {"value", "tool_call"});
    for (Json& each : read_calls(call != nullptr ? *call : Field{"content", part}))
      content.calls.push_back(std::move(each));
    return true;
  }
  const Field* result = find_value(part, {"toolResult", "functionResponse", "function_response"});
  if (result == nullptr && !same_name(type, "tool_result")) return false;
  content.results.push_back(result_message(result != nullptr ? result->second : part));
  return true;
}

void add_part(const Json& part, const IgnoredColumns& ignored, Content& content) {
  if (part.is_string()) {
    content.text += content.parts.emplace_back(text::AnswerMask::Part{part.get<std::string>()}).text;
    return;
  }
  if (!part.is_object()) throw InputError("a part of the content is {}, but must be text", describe(part));
  const Field* type_field = find_value(part, {"type"});
  const std::string type = type_field != nullptr ? text_of(*type_field) : "";
  if (add_tool_part(part, type, content) || part.contains("cachePoint")) return;

  const bool trained = read_training_mark(part, ignored).value_or(true);
  if (is_one_of(type, {"reasoning", "thinking"}) || part.contains("reasoningContent") ||
      part.value("thought", Json()) == true) {
    if (!ignored.names(text::kReasoningKey))
      content.reasoning += content.parts.emplace_back(text::AnswerMask::Part{reasoning_in(part), trained}).text;
    return;
  }
  if (!type.empty() && !is_one_of(type, {"text", "input_text", "output_text", "refusal"}))
    throw InputError("content of type {:?} is not supported; only text can be trained on", type);
  for (const Field& field : part.get_ref<const Json::object_t&>()) {
    if (is_media_name(field.first) && !is_empty(field.second))
      throw InputError("a part of the content has {:?}; only text can be trained on", field.first);
  }
  const Field* text = find_value(part, {"text", "content", "value", "refusal"});
  if (text == nullptr) throw InputError("a part of the content has no \"text\"; only text can be trained on");
  content.text += content.parts.emplace_back(text::AnswerMask::Part{text_of(*text), trained}).text;
}

}  // namespace

Content read_content(const Field& field, const IgnoredColumns& ignored) {
  const Json& value = field.second;
  Content content;
  if (value.is_array()) {
    for (const Json& part : value) add_part(part, ignored, content);
  } else if (!value.is_object()) {
    content.text = text_of(field);
  } else if (const Field* parts = find_value(value, {"parts"})) {
    return read_content(*parts, ignored);
  } else {
    add_part(value, ignored, content);
  }
  return content;
}

std::string read_result(const Field& field) {
  const Json& value = field.second;
  if (!value.is_structured()) return text_of(field);
  if (value.is_array() && value.size() == 1 && value[0].size() == 1 && value[0].contains("json"))
    return value[0]["json"].dump();
  const bool has_parts = value.is_array() && !value.empty() && std::all_of(value.begin(), value.end(), is_text_part);
  return has_parts ? read_content(field, {}).text : value.dump();
}

bool is_training_mark(std::string_view key) {
  return is_one_of(trimmed(key),
                   {"weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable", "learn", "masked"});
}

std::optional<bool> read_training_mark(const Json& object, const IgnoredColumns& ignored) {
  std::optional<bool> trained;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (!is_training_mark(key) || is_empty(value) || ignored.names(key)) continue;
    const std::optional<bool> is_set = truth_of(value);
    if (!is_set) {
      throw UnreadPart("{:?} is {}, but must be 0 or 1, as a token is either trained or not; or use {}", key,
                       value.is_primitive() && !value.is_binary() ? value.dump() : std::string(describe(value)),
                       ignored.option_with({key}));
    }
    trained = trained.value_or(true) && *is_set != same_name(trimmed(key), "masked");
  }
  return trained;
}

bool is_media_name(std::string_view name) {
  return is_one_of(trimmed(name), {"image",       "images",       "img",       "image_url",  "image_urls", "image_path",
                                   "image_file",  "pixel_values", "audio",     "audios",     "audio_url",  "audio_path",
                                   "input_audio", "video",        "videos",    "video_url",  "video_path", "inlineData",
                                   "inline_data", "fileData",     "file_data", "attachments"});
}

}  // namespace graft::data
