#include "text/grammar/call_rules.h"

#include "text/grammar/regex_automaton.h"
#include "text/grammar/value_rules.h"

namespace graft::text {
namespace {

using State = Grammar::State;

class CallRules {
 public:
  CallRules(GrammarBuilder& builder, const CallSyntax& syntax, bool allows_several)
      : builder_(builder),
        syntax_(syntax),
        allows_several_(allows_several),
        values_(builder, syntax.style),
        rule_(builder.add_state()) {}

  void add(const std::string& name, const JsonSchema& schema) {
    const State named = builder_.literal(rule_, name);
    const State arguments = call_text(builder_, named, syntax_.to_arguments, name);
    for (const Shape& shape : shapes_of({&schema.root()}, builder_.budget())) {
      if ((shape.types() & JsonSchema::kObject) == 0) continue;
      if (syntax_.arguments == CallSyntax::Arguments::kObject) {
        end_call(builder_.call(arguments, values_.rule_for(shape, JsonSchema::kObject)), syntax_.to_next_call,
                 syntax_.to_end, name);
      } else {
        add_keys_and_values(named, name, shape);
      }
    }
    values_.finish();
  }

  State rule() const { return rule_; }

 private:
  void end_call(State from, const std::optional<std::string>& to_next_call, const std::string& to_end,
                const std::string& name) {
    builder_.accept(call_text(builder_, from, to_end, name));
    if (to_next_call && allows_several_) builder_.join(call_text(builder_, from, *to_next_call, name), rule_);
  }

  // Reads from the end of a key through its value.
  void add_value(State key, State to, const Schemas& schemas) {
    const bool is_raw = syntax_.arguments == CallSyntax::Arguments::kRaw;
    for (const Shape& shape : shapes_of(schemas, builder_.budget())) {
      // A string in double quotes with escapes is JSON's own, which every such syntax reads.
      const bool is_json_string = !is_raw && syntax_.escapes && syntax_.quote == "\"";
      const auto others =
          static_cast<uint8_t>(is_json_string ? JsonSchema::kAnyType : JsonSchema::kAnyType & ~JsonSchema::kString);
      builder_.join(builder_.call(builder_.literal(key, syntax_.to_value), values_.rule_for(shape, others)), to);
      if (is_json_string || (shape.types() & JsonSchema::kString) == 0) continue;
      const State open = builder_.literal(key, syntax_.to_string + syntax_.quote);
      if (is_raw) {
        builder_.join(values_.raw_string(open, shape, value_terminator()), to);
      } else {
        builder_.join(
            builder_.literal(values_.quoted_string(open, shape, syntax_.quote, syntax_.escapes), syntax_.quote), to);
      }
    }
  }

  // The start that all the markers after a raw value share, such as "</parameter>".
  std::string value_terminator() const {
    const std::string_view end = SpacedMarker(syntax_.to_end).core, next = SpacedMarker(syntax_.to_next_key).core;
    const std::string_view shared = end.substr(0, std::ranges::mismatch(end, next).in1 - end.begin());
    const size_t tag_end = shared.find('>');
    return std::string(tag_end != std::string_view::npos ? shared.substr(0, tag_end + 1)
                                                         : end.substr(0, end.find_first_of(" \n")));
  }

  void add_keys_and_values(State named, const std::string& name, const Shape& shape) {
    const auto start_key = [&](State as_first, State as_later) {
      const State key = builder_.follow(call_text(builder_, as_first, syntax_.to_arguments, name));
      builder_.join(builder_.literal(as_later, syntax_.to_next_key), key);
      return key;
    };
    if (shape.listed_values(builder_.budget()))
      throw InputError(R"(has an "enum" or a "const" of whole calls, which this template's calls can't enforce)");
    values_.note_choices(shape);
    std::vector<std::string> keys;
    const auto [none, some] =
        values_.properties(named, shape, [&](State as_first, State as_later, State to, const std::string& key) {
          add_value(builder_.literal(start_key(as_first, as_later), keys.emplace_back(key)), to, shape.property(key));
        });
    const State last = builder_.follow(some);
    if (const Schemas others = shape.other_properties(); Shape{others}.types() != 0) {
      Budget& budget = builder_.budget();
      const Automaton words = Automaton::of_anything_but(keys, budget)
                                  .intersected(regex_automaton(R"(\w{1,64})", RegexMatch::kWhole, budget), budget);
      add_value(builder_.text(start_key(none, last), words, GrammarBuilder::Escaping::kNone), last, others);
    }
    end_call(none, syntax_.empty_to_next_call, syntax_.empty_to_end, name);
    end_call(last, syntax_.to_next_call, syntax_.to_end, name);
  }

  GrammarBuilder& builder_;
  const CallSyntax& syntax_;
  bool allows_several_;
  ValueRules values_;
  State rule_;
};

// Compiles one tool apart, so that a failure leaves nothing behind. Throws an InputError unless it can be called.
JsonSchema checked_schema(const Json& parameters, const CallSyntax& syntax, Budget& budget) {
  JsonSchema schema(parameters, "its parameters", budget);
  GrammarBuilder trial(budget);
  CallRules rules(trial, syntax, /*allows_several=*/false);
  rules.add("f", schema);
  std::move(trial).finish(rules.rule());
  return schema;
}

}  // namespace

State call_text(GrammarBuilder& builder, State from, std::string_view text, const std::string& name) {
  constexpr int kIdLength = 9;  // The strictest templates take no other.
  for (const char letter : text) {
    for (int i = 0; letter == kCallId && i < kIdLength; ++i)
      from =
          builder.call(from, builder.character({{'0', '9'}, {'A', 'Z'}, {'a', 'z'}}, GrammarBuilder::Escaping::kNone));
    if (letter != kCallId) from = builder.literal(from, letter == kNameAgain ? name : std::string(1, letter));
  }
  return from;
}

// A tool that isn't strict gets its schema enforced too, as in vLLM, unless that fails; then any arguments will do.
State calls_rule(GrammarBuilder& builder, const CallSyntax& syntax, const ToolConstraint& tools) {
  CallRules rules(builder, syntax, tools.allows_several);
  const JsonSchema anything(true, "");
  std::deque<JsonSchema> schemas;
  Budget for_strict, for_others(Budget::kUnits / 4);
  for (const auto& [name, parameters, is_strict] : tools.tools) {
    try {
      const Json none = {{"type", "object"}, {"additionalProperties", false}};
      schemas.push_back(
          checked_schema(parameters.is_null() ? none : parameters, syntax, is_strict ? for_strict : for_others));
    } catch (const InputError& error) {
      if (is_strict) throw InputError("{:?} is strict, but {}", name, error.what());
      schemas.push_back(anything);
    }
    rules.add(name, schemas.back());
  }
  return rules.rule();
}

}  // namespace graft::text
