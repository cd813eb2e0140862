#include "text/grammar/reply_grammar.h"

#include "text/grammar/call_rules.h"
#include "text/grammar/regex_automaton.h"
#include "text/grammar/value_rules.h"

namespace graft::text {
namespace {

using State = Grammar::State;
constexpr auto kPlain = GrammarBuilder::Escaping::kNone;

// Each of these reads constrained content.

State add_content(GrammarBuilder& builder, State from, const SchemaConstraint& constraint) {
  const JsonSchema schema(constraint.schema, "its schema", builder.budget());
  ValueRules values(builder);
  const State rule = values.rule_for({&schema.root()});
  values.finish();
  // A model that has no chat template may have learned to start with a line break.
  return builder.call(builder.text(from, regex_automaton("[ \n]?", RegexMatch::kWhole, builder.budget()), kPlain),
                      rule);
}

State add_content(GrammarBuilder& builder, State from, const RegexConstraint& constraint) {
  return builder.text(from, regex_automaton(constraint.pattern, RegexMatch::kWhole, builder.budget()), kPlain);
}

State add_content(GrammarBuilder& builder, State from, const ChoiceConstraint& constraint) {
  const State end = builder.add_state();
  for (const std::string& choice : constraint.choices) builder.join(builder.literal(from, choice), end);
  return end;
}

State add_content(GrammarBuilder& builder, State from, std::monostate /*none*/) {
  return builder.text(from, Automaton::of_length(0, {}, builder.budget()), kPlain);
}

// Lets the model write freely, until it writes the first word of the marker that opens calls. That commits it to them.
void add_free_text(GrammarBuilder& builder, State from, const CallSyntax& calls, State calls_rule) {
  const std::string& marker = calls.after_content ? *calls.after_content : calls.opening;
  const std::string_view core = SpacedMarker(marker).core;
  const std::string_view trigger = core.substr(0, core.find_first_of(std::string{' ', '\n', kCallId}));
  builder.accept(builder.text(from, Automaton::without(trigger, builder.budget()), kPlain));
  if (trigger.starts_with('{')) return;  // A bare JSON object is a call only if it is the whole reply.
  const State triggered = builder.text(from, Automaton::through(trigger, builder.budget()), kPlain);
  builder.accept(
      builder.call(call_text(builder, triggered, marker.substr(marker.find(trigger) + trigger.size())), calls_rule));
}

// Adds all that may follow the reasoning.
void add_answer(GrammarBuilder& builder, State from, const ReplySyntax& syntax, const ContentConstraint& content,
                const std::string& content_place, const ToolConstraint& tools) {
  std::optional<State> calls;
  try {
    if (!tools.tools.empty()) calls = calls_rule(builder, syntax.calls.at(0), tools);
  } catch (const InputError& error) {
    throw InputError("tools: {}", error.what());
  }
  if (calls) builder.accept(builder.call(call_text(builder, from, syntax.calls[0].opening), *calls));
  if (tools.requires_call) return;
  const State open = builder.literal(from, syntax.content_opens[0]);
  if (calls && std::holds_alternative<std::monostate>(content))
    return add_free_text(builder, open, syntax.calls[0], *calls);
  try {
    const State end =
        std::visit([&](const auto& constraint) { return add_content(builder, open, constraint); }, content);
    builder.accept(builder.literal(end, syntax.content_close));
    if (!builder.productive_states()[open]) throw InputError("allows no reply at all");
  } catch (const InputError& error) {
    throw InputError("{}: {}", content_place, error.what());
  }
}

}  // namespace

Grammar reply_grammar(const ReplySyntax& syntax, ReasoningBlock block, const ContentConstraint& content,
                      const std::string& content_place, const ToolConstraint& tools) {
  Budget budget(tools.tools.empty() ? Budget::kUnits : 3 * Budget::kUnits);
  GrammarBuilder builder(budget);
  const State answer = builder.add_state();
  add_answer(builder, answer, syntax, content, content_place, tools);
  if (syntax.reasoning_open.empty() || block == ReasoningBlock::kClosed) return std::move(builder).finish(answer);

  const SpacedMarker open(syntax.reasoning_open), close(syntax.reasoning_close);
  const State opening = builder.add_state();
  const State inside = builder.follow(builder.literal(opening, std::string(open.before).append(open.core)));
  const State closed = builder.text(inside, Automaton::through(close.core, budget), kPlain);
  builder.join(builder.literal(closed, close.after), answer);
  if (!close.after.empty()) builder.join(closed, answer);  // Some templates leave that space out after an empty block.
  // A model that doesn't reason by its own choice isn't led into it, since it might never come out.
  return block == ReasoningBlock::kOpen ? std::move(builder).finish(inside)
                                        : std::move(builder).finish(answer, opening);
}

}  // namespace graft::text
