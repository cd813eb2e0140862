// An input is a JSON schema. Random walks through its grammar must give values that the schema accepts.
#include <random>

#include "fuzz/target.h"
#include "text/grammar/json_schema.h"
#include "text/grammar/matcher.h"
#include "text/grammar/reply_grammar.h"

namespace graft::fuzz {
namespace {

// Returns a text of the grammar, or nothing if the walk goes on for too long.
std::optional<std::string> walk(text::Matcher& matcher, std::mt19937& random) {
  constexpr size_t kLongest = 80;
  std::string text;
  for (text::Matcher::Set set = matcher.starting_at({matcher.grammar().start}); text.size() < kLongest;) {
    std::string bytes, closers;
    for (int byte = 0; byte < 256; ++byte) {
      if (matcher.step(set, static_cast<uint8_t>(byte)) == text::Matcher::kNowhere) continue;
      (byte == '"' || byte == ']' || byte == '}' ? closers : bytes) += static_cast<char>(byte);
    }
    const std::string& from = bytes.empty() || (!closers.empty() && random() % 3 == 0) ? closers : bytes;
    if (matcher.is_complete(set) && (from.empty() || random() % 3 == 0)) return text;
    require(!from.empty(), "a grammar has no dead end");
    text += from[random() % from.size()];
    set = matcher.step(set, static_cast<uint8_t>(text.back()));
  }
  return std::nullopt;
}

constexpr std::string_view kSchemaWords =
    R"(null true false [] {} "" -1 0.5 1e300 4294967296 "type": "string" "integer" "number" "array" "object" "enum": "const": )"
    R"("properties": "required": "additionalProperties": "items": "prefixItems": "minItems": "maxItems": "minLength": "maxLength": )"
    R"("pattern": "format": "date" "minimum": "exclusiveMaximum": "multipleOf": "anyOf": "allOf": "oneOf": "$ref":"#" \\d {2,9} (a|b)* [^a])";

}  // namespace

Target schema(const fs::path& /*scratch*/) {
  const auto run = [](std::string_view bytes) {
    const Json json = parse_json(bytes, "the schema");
    text::Matcher matcher(std::make_shared<const text::Grammar>(
        text::reply_grammar({}, text::ReasoningBlock::kAbsent, text::SchemaConstraint{json}, "the schema")));
    const text::JsonSchema checked(json, "the schema");
    std::mt19937 random(bytes.size());
    for (int turn = 0; turn < 2; ++turn) {
      if (const auto value = walk(matcher, random))
        require(checked.accepts_text(*value), "the grammar keeps to the schema");
    }
  };
  return {
      run,
      split(
          R"({"type":"object","properties":{"a":{"type":"integer","minimum":-3,"maximum":120},"b":{"enum":["x",1,null]}},"required":["a"]}
@@
{"type":"array","prefixItems":[{"type":"string","pattern":"^[a-c]+\\d$","maxLength":4}],"items":{"type":"boolean"},"maxItems":3}
@@
{"$defs":{"t":{"anyOf":[{"type":"null"},{"type":"array","items":{"$ref":"#/$defs/t"}}]}},"$ref":"#/$defs/t"}
@@
{"oneOf":[{"type":"number","exclusiveMinimum":0.5,"maximum":2},{"allOf":[{"type":"string"},{"format":"date"}]}]})"),
      split(kSchemaWords, " ")};
}

}  // namespace graft::fuzz
