#include "server/api/constraints.h"

#include <algorithm>
#include <set>

#include "server/api/api_error.h"

namespace graft::server {
namespace {

// Returns null if `object` isn't an object, or lacks the key.
Json member(const Json& object, const char* key) { return object.is_object() ? object.value(key, Json()) : Json(); }

// Reads one of vLLM's kinds of constraint, which the parameter `param` gave.
text::ContentConstraint read_content(std::string_view kind, const Json& value, const std::string& param) {
  if (kind == "json") return text::SchemaConstraint{value.is_string() ? Body(value.get<std::string>()).whole() : value};
  if (kind == "json_object" && value == true) return text::SchemaConstraint{{{"type", "object"}}};
  if (kind == "regex" && value.is_string()) return text::RegexConstraint{value};
  if (kind == "choice" && value.is_array() && !value.empty() && std::ranges::all_of(value, &Json::is_string))
    return text::ChoiceConstraint{value};
  throw ApiError({.param = param},
                 "{}: can't enforce this {:.40}; give json (a schema), json_object (true), regex (a pattern) or choice "
                 "(a list of texts)",
                 param, kind);
}

void read_content_constraint(Body& body, Constraints& constraints) {
  const auto add = [&](const std::string& param, std::string_view kind, const Json& value) {
    if (!constraints.content_param.empty())
      throw ApiError({.param = param}, "{} and {} both constrain the reply; give one constraint",
                     constraints.content_param, param);
    constraints.content = read_content(kind, value, param);
    constraints.content_param = param;
  };
  if (const Json* format = body.find("response_format")) {
    const Json type = member(*format, "type"), schema = member(member(*format, "json_schema"), "schema");
    body.require(
        type == "text" || type == "json_object" ||
            (type == "json_schema" && (schema.is_object() || schema.is_boolean())),
        "response_format",
        R"({"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}})");
    if (type == "json_object") add("response_format", "json_object", true);
    if (type == "json_schema") add("response_format", "json", schema);
  }
  if (const Json* outputs = body.find("structured_outputs")) {
    body.require(outputs->is_object(), "structured_outputs", R"(an object such as {"regex": "[0-9]+"})");
    for (const auto& [kind, value] : outputs->items()) {
      if (!value.is_null() && (value != false || kind == "json")) add("structured_outputs", kind, value);
    }
  }
  for (const std::string kind : {"json", "regex", "choice"}) {
    if (const Json* value = body.find("guided_" + kind)) add("guided_" + kind, kind, *value);
  }
}

// Keeps only the tools that `listed` names, each as {"type": "function", "function": {"name": ...}}.
void keep_listed(const Json& listed, Body& body, text::ToolConstraint& constraint) {
  constexpr std::string_view kExpectation =
      R"("none", "auto", "required", or an object that names functions from `tools`)";
  body.require(listed.is_array() && !listed.empty(), "tool_choice", kExpectation);
  std::set<std::string> offered, kept;
  for (const auto& tool : constraint.tools) offered.insert(tool.name);
  for (const Json& entry : listed) {
    const Json name = member(member(entry, "function"), "name");
    body.require(name.is_string() && offered.contains(name), "tool_choice", kExpectation);
    kept.insert(name.get<std::string>());
  }
  constraint.omits_tools =
      std::erase_if(constraint.tools, [&](const auto& tool) { return !kept.contains(tool.name); }) > 0;
}

text::ToolConstraint read_tool_choice(Body& body, const Json& tools) {
  text::ToolConstraint constraint{.allows_several = body.flag("parallel_tool_calls", true)};
  const Json* given = body.find("tool_choice");
  const Json choice = given != nullptr ? *given : Json("auto");
  if (choice == "none") return {};
  for (const Json& tool : tools) {
    const Json function = member(tool, "function"), name = member(function, "name");
    body.require(name.is_string(), "tools", "a list of functions, each with a name");
    constraint.tools.push_back({name, member(function, "parameters"), member(function, "strict") == true});
  }
  if (choice == "auto") return constraint;
  body.require(!constraint.tools.empty(), "tool_choice", R"("none" or "auto" in a request that has no tools)");
  constraint.requires_call = true;
  if (member(choice, "type") == "allowed_tools") {
    const Json allowed = member(choice, "allowed_tools"), mode = member(allowed, "mode");
    body.require(mode == "auto" || mode == "required", "tool_choice",
                 R"(allowed_tools whose mode is "auto" or "required")");
    constraint.requires_call = mode == "required";
    keep_listed(member(allowed, "tools"), body, constraint);
  } else if (choice != "required") {
    constraint.allows_several = false;
    keep_listed(Json::array({choice}), body, constraint);
  }
  return constraint;
}

}  // namespace

Constraints read_constraints(Body& body, const Json& tools) {
  Constraints constraints{.tools = read_tool_choice(body, tools)};
  read_content_constraint(body, constraints);
  return constraints;
}

}  // namespace graft::server
