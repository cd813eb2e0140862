#include "text/grammar/value_rules.h"

#include <algorithm>

#include "text/grammar/numbers.h"
#include "text/grammar/regex_automaton.h"

namespace graft::text {
namespace {

using Escaping = GrammarBuilder::Escaping;

// The tightest of the nodes' limits on a length.
std::pair<int64_t, std::optional<int64_t>> limits_of(const Shape& shape, int64_t JsonSchema::Node::* least,
                                                     std::optional<int64_t> JsonSchema::Node::* most) {
  std::pair<int64_t, std::optional<int64_t>> limits;
  for (const JsonSchema::Node* node : shape.nodes) {
    limits.first = std::max(limits.first, node->*least);
    if (const auto& own = node->*most) limits.second = std::min(*own, limits.second.value_or(*own));
  }
  return limits;
}

}  // namespace

ValueRules::ValueRules(GrammarBuilder& builder, ValueStyle style)
    : builder_(builder), style_(std::move(style)), space_(builder.add_state()) {
  builder_.accept(builder_.text(space_, regex_automaton(R"( ?|\n[ \t]{0,24})", RegexMatch::kWhole, builder_.budget()),
                                Escaping::kNone));
}

// Jinja's dictsort ignores case.
void ValueRules::sort_as_templates_do(std::vector<Shape::Property>& properties) {
  std::ranges::stable_sort(properties, [](const auto& left, const auto& right) {
    const auto lower = [](unsigned char letter) { return std::tolower(letter); };
    return std::ranges::lexicographical_compare(left.name, right.name, {}, lower, lower);
  });
}

// Rules are built from a queue, so that a deep schema takes no deep recursion.
Grammar::State ValueRules::rule_for(const Schemas& schemas) {
  builder_.budget().spend(schemas.size());
  const auto [entry, is_new] = rules_.try_emplace(schemas);
  if (is_new) unbuilt_.push_back({entry->second = builder_.add_state(), schemas});
  return entry->second;
}

Grammar::State ValueRules::rule_for(const Shape& shape, uint8_t types) {
  const State rule = builder_.add_state();
  add_shape(rule, shape, types);
  return rule;
}

void ValueRules::finish() {
  for (; !unbuilt_.empty(); unbuilt_.pop_front()) {
    const auto& [rule, schemas, known] = unbuilt_.front();
    for (const Shape& shape : shapes_of(schemas, builder_.budget(), known))
      add_shape(rule, shape, JsonSchema::kAnyType);
  }
  if (overlaps_.empty()) return;
  const std::vector<bool> productive = builder_.productive_states();
  for (const auto& [node, rule] : std::exchange(overlaps_, {})) {
    if (productive[rule])
      throw InputError(R"(has a "oneOf" at {} whose options overlap, which can't be enforced; use "anyOf")",
                       node->place);
  }
}

void ValueRules::note_choices(const Shape& shape) {
  for (const JsonSchema::Node* node : shape.nodes) {
    if (node->one_of.empty() || !choices_.insert(node).second) continue;
    const State overlap = builder_.add_state();
    overlaps_.emplace_back(node, overlap);
    JsonSchema::Node& plain =
        without_choices_.emplace_back(*node);  // The options are compared under its other keywords.
    plain.one_of.clear();
    for (size_t second = 0; second < node->one_of.size(); ++second) {
      builder_.budget().spend(20 * second);
      for (size_t first = 0; first < second; ++first)
        unbuilt_.push_back({overlap, {node->one_of[first], node->one_of[second]}, {{&plain}}});
    }
  }
}

void ValueRules::add_shape(State rule, const Shape& shape, uint8_t types) {
  note_choices(shape);
  types &= shape.types();
  if (const auto values = shape.listed_values(builder_.budget())) {
    for (const Json& value : *values) {
      if ((JsonSchema::type_of(value) & types) != 0) builder_.accept(exact_value(rule, value));
    }
    return;
  }
  const auto add = [&](State part) { builder_.accept(builder_.call(rule, part)); };
  if ((types & JsonSchema::kNull) != 0) builder_.accept(exact_value(rule, nullptr));
  if ((types & JsonSchema::kBoolean) != 0) {
    for (const bool value : {true, false}) builder_.accept(exact_value(rule, value));
  }
  if ((types & JsonSchema::kInteger) != 0) add(number_rule(shape, (types & JsonSchema::kFraction) == 0));
  if ((types & JsonSchema::kString) != 0) add(string_rule(shape));
  if ((types & JsonSchema::kArray) != 0) add(array_rule(shape));
  if ((types & JsonSchema::kObject) != 0) add(object_rule(shape));
}

Grammar::State ValueRules::exact_text(State from, const std::string& text, bool is_key) {
  if (is_key && style_.has_bare_keys) return builder_.literal(from, text);
  if (!style_.raw_quote.empty()) return builder_.literal(from, style_.raw_quote + text + style_.raw_quote);
  from = builder_.literal(from, "\"");
  for (const char32_t letter : code_points(text)) {
    const bool has_one_spelling = letter >= ' ' && letter < 0x7F && letter != '"' && letter != '\\' && letter != '/';
    from = has_one_spelling ? builder_.literal(from, utf8_of(letter))
                            : builder_.call(from, builder_.character({{letter, letter}}, Escaping::kJsonString));
  }
  return builder_.literal(from, "\"");
}

Grammar::State ValueRules::exact_value(State from, const Json& value) {
  if (value.is_string()) return exact_text(from, value, /*is_key=*/false);
  if (!value.is_structured()) {
    const State end = builder_.follow(builder_.literal(from, value.dump()));
    if (style_.takes_python_words && !value.is_number())
      builder_.join(builder_.literal(from, value.is_null() ? "None" : value == true ? "True" : "False"), end);
    if (value.is_number_float() && JsonSchema::type_of(value) == JsonSchema::kInteger)
      builder_.join(builder_.literal(from, fmt::format("{:.0f}", value.get<double>())), end);
    return end;
  }
  State state = space(builder_.literal(from, value.is_array() ? "[" : "{"));
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) state = comma(state);
    if (value.is_object()) state = after_key(exact_text(state, item.key(), /*is_key=*/true));
    state = exact_value(state, *item);
  }
  return builder_.literal(value.empty() ? state : space(state), value.is_array() ? "]" : "}");
}

// Returns nothing if only the length is limited, and a count will do.
std::optional<Automaton> ValueRules::string_automaton(const Shape& shape) const {
  std::optional<Automaton> all;
  for (const JsonSchema::Node* node : shape.nodes) {
    for (const Automaton& pattern : node->patterns) all = all ? all->intersected(pattern, builder_.budget()) : pattern;
  }
  const auto [least, most] = limits_of(shape, &JsonSchema::Node::min_length, &JsonSchema::Node::max_length);
  if (all && (least > 0 || most))
    all = all->intersected(Automaton::of_length(least, most, builder_.budget()), builder_.budget());
  return all;
}

Automaton ValueRules::all_strings(const Shape& shape) {
  note_choices(shape);
  Budget& budget = builder_.budget();
  if (const auto values = shape.listed_values(budget)) {
    std::vector<std::string> words;
    for (const Json& value : *values) {
      if (value.is_string()) words.push_back(value);
    }
    Automaton listed = Automaton::of_anything_but(words, budget);
    for (Automaton::State& state : listed.states) state.accepts = !state.accepts;
    return listed;
  }
  const auto [least, most] = limits_of(shape, &JsonSchema::Node::min_length, &JsonSchema::Node::max_length);
  std::optional<Automaton> allowed = string_automaton(shape);
  return allowed ? *std::move(allowed) : Automaton::of_length(least, most, budget);
}

Grammar::State ValueRules::raw_string(State from, const Shape& shape, std::string_view terminator) {
  Budget& budget = builder_.budget();
  return builder_.text(from, all_strings(shape).intersected(Automaton::without(terminator, budget), budget),
                       Escaping::kNone);
}

Grammar::State ValueRules::quoted_string(State from, const Shape& shape, std::string_view quote, bool escapes) {
  return escapes ? builder_.text(from, all_strings(shape), Escaping::kSingleQuoted) : raw_string(from, shape, quote);
}

Grammar::State ValueRules::string_rule(const Shape& shape) {
  const std::string quote = style_.raw_quote.empty() ? "\"" : style_.raw_quote;
  const State rule = builder_.add_state();
  State state = builder_.literal(rule, quote);
  if (!style_.raw_quote.empty()) {
    state = raw_string(state, shape, quote);
  } else if (const std::optional<Automaton> allowed = string_automaton(shape)) {
    state = builder_.text(state, *allowed, Escaping::kJsonString);
  } else {
    const auto [least, most] = limits_of(shape, &JsonSchema::Node::min_length, &JsonSchema::Node::max_length);
    state = builder_.repeat(state, builder_.character(complement({}), Escaping::kJsonString), least, most);
  }
  builder_.accept(builder_.literal(state, quote));
  return rule;
}

Grammar::State ValueRules::number_rule(const Shape& shape, bool integers_only) {
  std::vector<JsonSchema::Bound> bounds;
  std::vector<Json> divisors;
  for (const JsonSchema::Node* node : shape.nodes) {
    std::ranges::copy(node->bounds, std::back_inserter(bounds));
    if (!node->multiple_of.is_null()) divisors.push_back(node->multiple_of);
  }
  const bool is_plain = bounds.empty() && divisors.empty();
  if (is_plain && plain_numbers_.contains(integers_only)) return plain_numbers_[integers_only];
  const State rule = builder_.add_state();
  builder_.accept(
      builder_.text(rule, number_automaton(integers_only, bounds, divisors, builder_.budget()), Escaping::kNone));
  if (is_plain) plain_numbers_[integers_only] = rule;
  return rule;
}

Grammar::State ValueRules::array_rule(const Shape& shape) {
  const auto [least, most] = limits_of(shape, &JsonSchema::Node::min_items, &JsonSchema::Node::max_items);
  int64_t singles = 1;  // The items that are read one by one: any tuple's, and at least the first, which has no comma.
  for (const JsonSchema::Node* node : shape.nodes) singles = std::max(singles, std::ssize(node->prefix_items));
  const State rule = builder_.add_state(), last = builder_.add_state();
  builder_.accept(builder_.literal(space(last), "]"));
  State state = builder_.literal(rule, "[");
  for (int64_t index = 0; index < singles; ++index) {
    if (index >= least) builder_.join(state, last);
    if (index == most) return rule;
    state = builder_.call(index == 0 ? space(state) : comma(state), rule_for(shape.item(index)));
  }
  const State later_item = builder_.add_state();
  builder_.accept(builder_.call(comma(later_item), rule_for(shape.item(singles))));
  builder_.join(builder_.repeat(state, later_item, std::max<int64_t>(least - singles, 0),
                                most ? std::optional(*most - singles) : most),
                last);
  return rule;
}

Grammar::State ValueRules::object_rule(const Shape& shape) {
  const State rule = builder_.add_state();
  const auto start_member = [&](State as_first, State as_later) {
    const State member = builder_.follow(space(as_first));
    builder_.join(comma(as_later), member);
    return member;
  };
  std::vector<std::string> names;
  const auto [none, some] = properties(
      builder_.literal(rule, "{"), shape, [&](State as_first, State as_later, State to, const std::string& name) {
        const State key = exact_text(start_member(as_first, as_later), names.emplace_back(name), /*is_key=*/true);
        builder_.join(builder_.call(after_key(key), rule_for(shape.property(name))), to);
      });
  const State last = builder_.follow(some);
  if (const Schemas others = shape.other_properties(); Shape{others}.types() != 0) {
    Budget& budget = builder_.budget();
    const Automaton undeclared = Automaton::of_anything_but(names, budget);
    State key = start_member(none, last);
    if (style_.has_bare_keys) {
      key = builder_.text(key, undeclared.intersected(regex_automaton(R"(\w+)", RegexMatch::kWhole, budget), budget),
                          Escaping::kNone);
    } else {
      key = builder_.literal(builder_.text(builder_.literal(key, "\""), undeclared, Escaping::kJsonString), "\"");
    }
    builder_.join(builder_.call(after_key(key), rule_for(others)), last);
  }
  for (const State end : {none, last}) builder_.accept(builder_.literal(space(end), "}"));
  return rule;
}

}  // namespace graft::text
