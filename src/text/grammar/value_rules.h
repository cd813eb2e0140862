// Builds the grammar of the values that a JSON Schema allows.
#pragma once

#include <deque>
#include <set>

#include "text/chat/reply_syntax.h"
#include "text/grammar/grammar.h"
#include "text/grammar/shapes.h"

namespace graft::text {

// An object's keys come in the schema's order, and any others after them. White space is bounded, so that a model can't
// go on with it for ever.
class ValueRules {
 public:
  using State = Grammar::State;

  // The default style is JSON.
  explicit ValueRules(GrammarBuilder& builder, ValueStyle style = {});

  // The rules that these two return are whole only after `finish`. The schemas must live until then.
  State rule_for(const Schemas& schemas);
  State rule_for(const Shape& shape, uint8_t types);
  // Reads a string of this shape as it is, with no quotes or escapes, and without `terminator`.
  State raw_string(State from, const Shape& shape, std::string_view terminator);
  // Reads such a string as it stands between two of `quote`, which is one character.
  State quoted_string(State from, const Shape& shape, std::string_view quote, bool escapes);
  // Has `finish` check the shape's `oneOf`. The methods above do this themselves.
  void note_choices(const Shape& shape);
  // Throws an InputError if two options of a `oneOf` overlap, since it is enforced as an `anyOf`.
  void finish();

  // Reads each of an object's properties in order, leaving out any optional ones. add(as_first, as_later, to, name)
  // adds the paths of one, from both of those states. Returns the states that are reached with no property, and with
  // some.
  template <class Add>
  std::pair<State, State> properties(State from, const Shape& shape, const Add& add) {
    std::vector<Shape::Property> all = shape.properties();
    if (style_.sorts_keys) sort_as_templates_do(all);
    State none = from, some = builder_.add_state();
    for (const Shape::Property& property : all) {
      const State next = builder_.add_state();
      add(none, some, next, property.name);
      if (property.is_required) {
        none = builder_.add_state();
      } else {
        builder_.join(some, next);
      }
      some = next;
    }
    return {none, some};
  }

 private:
  struct Unbuilt {
    State rule;
    Schemas schemas;
    Shape known;
  };

  static void sort_as_templates_do(std::vector<Shape::Property>& properties);

  void add_shape(State rule, const Shape& shape, uint8_t types);
  State space(State from) { return builder_.call(from, space_); }
  State comma(State from) { return space(builder_.literal(from, ",")); }
  State after_key(State from) { return space(builder_.literal(from, ":")); }
  State exact_text(State from, const std::string& text, bool is_key);
  State exact_value(State from, const Json& value);
  std::optional<Automaton> string_automaton(const Shape& shape) const;
  State string_rule(const Shape& shape);
  State number_rule(const Shape& shape, bool integers_only);
  State array_rule(const Shape& shape);
  State object_rule(const Shape& shape);
  Automaton all_strings(const Shape& shape);

  GrammarBuilder& builder_;
  ValueStyle style_;
  State space_;
  std::map<Schemas, State> rules_;
  std::map<bool, State> plain_numbers_;
  std::deque<Unbuilt> unbuilt_;
  std::deque<JsonSchema::Node> without_choices_;
  std::set<const JsonSchema::Node*> choices_;
  std::vector<std::pair<const JsonSchema::Node*, State>> overlaps_;  // A oneOf, and what two of its options both allow.
};

}  // namespace graft::text
