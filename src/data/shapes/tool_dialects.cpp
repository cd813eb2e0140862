#include "data/shapes/tool_dialects.h"

namespace graft::data {
namespace {

Json as_list(Json value) { return value.is_array() ? std::move(value) : Json::array({std::move(value)}); }

// A call or a tool is {"type": "function", "function": {...}}, or the inner object alone. Gives the inner object.
const Json& function_of(const Json& entry, std::string_view what) {
  if (!entry.is_object()) throw InputError("{} is {}, but must be an object", what, describe(entry));
  const Field* inner = find_value(entry, {"function", "toolSpec"});
  const Json& function = inner != nullptr && inner->second.is_object() ? inner->second : entry;
  if (!function.contains("name") || !function["name"].is_string()) throw InputError("{} has no \"name\"", what);
  return function;
}

// Templates serialise the arguments themselves, so a JSON string would come out encoded twice.
Json arguments_of(const Json& function) {
  const Field* field = find_value(function, {"arguments", "parameters", "args", "input"});
  if (field == nullptr || is_empty(field->second)) return Json::object();
  Json arguments = unpacked(*field);
  if (arguments.is_string()) arguments = unpacked({field->first, arguments});
  if (arguments.is_object()) return arguments;
  throw InputError("{:?} is {}, but must be an object or an object as a JSON string", field->first,
                   describe(arguments));
}

Json standard_tool(const Json& tool, const std::string& what) {
  const Json& given = function_of(tool, what);
  if (&given != &tool && tool.contains("function")) return tool;
  Json function = given;
  if (const Field* schema = find_value(given, {"input_schema", "inputSchema"})) {
    function.erase(schema->first);
    function["parameters"] = schema->second.contains("json") ? schema->second["json"] : schema->second;
  }
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace

Json read_tools(const Field& field) {
  Json tools = Json::array();
  if (is_empty(field.second)) return tools;
  for (const Json& entry : as_list(unpacked(field))) {
    if (entry.is_null()) continue;
    // Gemini and Bedrock wrap the list. Their toolConfig may also have no tools, and only say how to choose one.
    const Field* inner =
        entry.is_object() ? find_value(entry, {"functionDeclarations", "function_declarations", "tools"}) : nullptr;
    if (inner != nullptr && !entry.contains("name")) {
      for (Json& tool : read_tools(*inner)) tools.push_back(std::move(tool));
    } else if (!same_name(field.first, "toolConfig")) {
      tools.push_back(standard_tool(entry, fmt::format("an entry of {:?}", field.first)));
    }
  }
  return tools;
}

Json read_calls(const Field& field) {
  Json calls = Json::array();
  if (is_empty(field.second)) return calls;
  for (const Json& entry : as_list(unpacked(field))) {
    const Json& function = function_of(entry, "a tool call");
    Json call = object_for(3);
    if (const Field* id = find_value(entry, {"id", "toolUseId", "call_id"})) call["id"] = id->second;
    call["type"] = "function";
    call["function"]["name"] = function["name"];
    call["function"]["arguments"] = arguments_of(function);
    calls.push_back(std::move(call));
  }
  return calls;
}

}  // namespace graft::data
