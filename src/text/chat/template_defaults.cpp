#include "text/chat/template_defaults.h"

#include <fmt/ranges.h>

namespace graft::text {
namespace {

// JSON's strings, numbers and booleans are valid Jinja too, and its quoting keeps a user's text from being read as
// code.
std::string jinja_literal(const Json& value) {
  if (value.is_null()) return "none";
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (auto item = value.begin(); item != value.end(); ++item)
    items.push_back((value.is_object() ? Json(item.key()).dump() + ": " : "") + jinja_literal(*item));
  const std::string inner = fmt::to_string(fmt::join(items, ", "));
  return value.is_object() ? "{" + inner + " }" : "[" + inner + "]";
}

std::string system_lines(const MessageStyle& style, const std::string& system) {
  const auto content_of = [&](const std::string& text) {
    return jinja_literal(restyled_message({{"content", text}}, style)["content"]);
  };
  std::string lines = fmt::format(
      "{{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}}"
      "{{%- set messages = [{{'role': 'system', 'content': {} }}] + messages %}}{{%- endif %}}\n",
      content_of(system));
  if (!style.system_opens_user_turn) return lines;
  return lines + fmt::format(
                     "{{%- if messages | length > 1 and messages[1]['role'] == 'user' %}}{{%- set messages = "
                     "[{{'role': 'user', 'content': messages[0]['content'] + {} + messages[1]['content'] }}] + "
                     "messages[2:] %}}{{%- endif %}}\n",
                     content_of("\n\n"));
}

}  // namespace

std::string add_defaults(const std::string& source, const MessageStyle& style, const std::string& system,
                         const Json& arguments) {
  std::string lines;
  for (auto argument = arguments.begin(); argument != arguments.end(); ++argument) {
    lines += fmt::format("{{%- if {0} is not defined or {0} is none %}}{{%- set {0} = {1} %}}{{%- endif %}}\n",
                         argument.key(), jinja_literal(*argument));
  }
  if (!system.empty()) lines += system_lines(style, system);
  // A resumed or repeated run starts from its own copy of the template, which already has these lines.
  return source.starts_with(lines) ? source : lines + source;
}

}  // namespace graft::text
