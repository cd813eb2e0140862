#include "text/chat/call_parser.h"

#include <set>

#include "text/chat/message_style.h"

namespace graft::text {
namespace {

const Json& member_of(const Json& object, std::string_view key) {
  static const Json kNone;
  return object.is_object() && object.contains(key) ? object[key] : kNone;
}

// Collects the names of the types that a schema mentions. A tool's schema may be anything, so nothing here is an error.
void add_types(const Json& schema, const Json& root, std::set<std::string>& types, int& visits_left) {
  if (--visits_left < 0) return;
  for (const Json& type : member_of(schema, "type")) {
    if (type.is_string()) types.insert(type.get<std::string>());
  }
  for (const Json& value : member_of(schema, "enum")) types.insert(value.type_name());
  if (schema.is_object() && schema.contains("const")) types.insert(schema["const"].type_name());
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& option : member_of(schema, keyword)) add_types(option, root, types, visits_left);
  }
  if (const Json& reference = member_of(schema, "$ref");
      reference.is_string() && reference.get<std::string>().starts_with('#')) {
    try {
      add_types(root.at(Json::json_pointer(reference.get<std::string>().substr(1))), root, types, visits_left);
    } catch (const Json::exception&) {
      return;
    }
  }
}

class CallReader {
 public:
  CallReader(Scanner scanner, const CallSyntax& syntax, const Json& tools)
      : scanner(scanner), syntax_(syntax), tools_(tools) {}

  std::vector<ToolCall> read() {
    std::vector<ToolCall> calls;
    for (Next next = Next::kCall; next != Next::kEnd;) {
      scanner.skip_space();
      ToolCall& call = calls.emplace_back(std::string(scanner.take_name()));
      next = syntax_.arguments == CallSyntax::Arguments::kObject ? read_object(call) : read_keys_and_values(call);
      if (call.name.empty() || next == Next::kNothing) return {};
    }
    return calls;
  }

  Scanner scanner;

 private:
  enum class Next { kNothing, kKey, kCall, kEnd };

  // Reads a marker that a name or a key must follow.
  static bool take_before_word(Scanner& from, const std::optional<std::string>& marker) {
    Scanner ahead = from;
    if (!marker || !ahead.take(*marker)) return false;
    Scanner word = ahead;
    word.skip_space();
    if (word.take_name().empty()) return false;
    from = ahead;
    return true;
  }

  static Next take_call_or_end(Scanner& from, const std::optional<std::string>& to_next_call,
                               const std::string& to_end) {
    if (take_before_word(from, to_next_call)) return Next::kCall;
    return from.take(to_end) ? Next::kEnd : Next::kNothing;
  }

  // Reads what follows a value. A key counts only if what leads to its value comes soon after it.
  Next take_after_value(Scanner& from) const {
    if (Scanner ahead = from; ahead.take(syntax_.to_next_key)) {
      const size_t key_begin = ahead.at;
      if (take_key(ahead)) {
        from.at = key_begin;
        return Next::kKey;
      }
    }
    return take_call_or_end(from, syntax_.to_next_call, syntax_.to_end);
  }

  // Returns a key, and the marker that followed it.
  std::optional<std::pair<std::string, const std::string*>> take_key(Scanner& from) const {
    constexpr size_t kLongestKey = 256;
    from.skip_space();
    const size_t begin = from.at;
    // A quoted call is code, whose keys are names. Elsewhere a key may be any line of text.
    if (syntax_.arguments == CallSyntax::Arguments::kQuoted) from.take_name();
    for (; from.at < from.text.size() && from.at - begin < kLongestKey; ++from.at) {
      const size_t size = from.at - begin;
      for (const std::string* marker : {&syntax_.to_string, &syntax_.to_value}) {
        if (size > 0 && from.take(*marker)) return std::pair(std::string(from.text.substr(begin, size)), marker);
      }
      if (syntax_.arguments == CallSyntax::Arguments::kQuoted || from.text[from.at] == '\n') break;
    }
    return std::nullopt;
  }

  Next read_object(ToolCall& call) {
    if (!scanner.take(syntax_.to_arguments)) return Next::kNothing;
    scanner.skip_space();
    const size_t begin = scanner.at;
    const std::optional<Json> arguments = scanner.take_value(syntax_.style);
    if (!arguments || !arguments->is_object()) return Next::kNothing;
    const std::string_view written = scanner.text.substr(begin, scanner.at - begin);
    call.arguments = Json::accept(written) ? std::string(written) : spaced_json(*arguments);
    return take_call_or_end(scanner, syntax_.to_next_call, syntax_.to_end);
  }

  Next read_keys_and_values(ToolCall& call) {
    Json arguments = Json::object();
    Next next = take_call_or_end(scanner, syntax_.empty_to_next_call, syntax_.empty_to_end);
    if (next == Next::kNothing && scanner.take(syntax_.to_arguments)) next = Next::kKey;
    while (next == Next::kKey) {
      const auto key = take_key(scanner);
      if (!key) return Next::kNothing;
      Json& value = arguments[key->first];
      if (syntax_.arguments == CallSyntax::Arguments::kQuoted) {
        next = read_literal(value);
        continue;
      }
      scanner.skip_part_of(SpacedMarker(*key->second).after);
      next = read_raw_text("", value);
      if (next == Next::kNothing || (syntax_.to_string != syntax_.to_value && key->second == &syntax_.to_string))
        continue;
      value = typed(value.get<std::string>(), syntax_.to_string == syntax_.to_value ? types_of(call.name, key->first)
                                                                                    : std::set<std::string>{"any"});
    }
    call.arguments = spaced_json(arguments);
    return next;
  }

  // Text with no escapes ends at the first `quote` that the rest of a call can follow.
  Next read_raw_text(std::string_view quote, Json& value) {
    for (size_t end = scanner.at; end < scanner.text.size(); ++end) {
      const bool is_candidate = quote.empty() ? std::isspace(static_cast<unsigned char>(scanner.text[end])) == 0
                                              : scanner.text.substr(end).starts_with(quote);
      Scanner ahead{scanner.text, end + quote.size()};
      const Next next = is_candidate ? take_after_value(ahead) : Next::kNothing;
      if (next == Next::kNothing) continue;
      const std::string_view text = scanner.text.substr(scanner.at, end - scanner.at);
      value = quote.empty() ? without_part_of(SpacedMarker(syntax_.to_end).before, text) : text;
      scanner = ahead;
      return next;
    }
    return Next::kNothing;
  }

  Next read_literal(Json& value) {
    if (!syntax_.escapes && scanner.take(syntax_.quote)) return read_raw_text(syntax_.quote, value);
    Scanner ahead = scanner;
    if (std::optional<Json> literal = ahead.take_value(syntax_.style)) {
      if (const Next next = take_after_value(ahead); next != Next::kNothing) {
        value = *std::move(literal);
        scanner = ahead;
        return next;
      }
    }
    return Next::kNothing;
  }

  std::set<std::string> types_of(const std::string& name, const std::string& key) const {
    std::set<std::string> types;
    for (const Json& tool : tools_) {
      const Json& function = tool.contains("function") ? tool["function"] : tool;
      if (member_of(function, "name") != name) continue;
      const Json& parameters = member_of(function, "parameters");
      int visits_left = 100;
      add_types(member_of(member_of(parameters, "properties"), key), parameters, types, visits_left);
    }
    return types;
  }

  // Where the schema allows both a string and the value that its text spells, or says nothing, it is the value only if
  // the template would write that value in just this way.
  Json typed(const std::string& text, const std::set<std::string>& types) const {
    Scanner literal{text};
    const std::optional<Json> value = literal.take_value(syntax_.style);
    literal.skip_space();
    if (!value || !literal.rest().empty()) return text;
    if (!types.empty() && !types.contains("string")) return *value;
    const bool is_allowed = types.empty() || types.contains(value->type_name()) ||
                            (value->is_number_integer() && types.contains("integer"));
    const std::string usual = value->is_null()      ? syntax_.null_word
                              : value->is_boolean() ? (*value == true ? syntax_.true_word : syntax_.false_word)
                                                    : spaced_json(*value);
    return is_allowed && !value->is_string() && text == usual ? *value : Json(text);
  }

  const CallSyntax& syntax_;
  const Json& tools_;
};

}  // namespace

std::vector<ToolCall> parse_calls(Scanner& scanner, const CallSyntax& syntax, const Json& tools) {
  CallReader reader(scanner, syntax, tools);
  std::vector<ToolCall> calls = reader.read();
  if (!calls.empty()) scanner = reader.scanner;
  return calls;
}

}  // namespace graft::text
