#include "workflows/inputs/constraint_spec.h"

#include "base/spelling.h"

namespace graft::workflows {

void ConstraintSpec::declare(Options& options) {
  // clang-format off
  options.insert(options.end(), {
      {.name = "json-schema", .target = &json_schema, .help = "Make each reply a JSON value that this schema accepts",
       .placeholder = "FILE"},
      {.name = "regex", .target = &regex, .help = "Make each reply match this regular expression in full",
       .placeholder = "PATTERN"},
      {.name = "choice", .target = &choices, .help = "Make each reply one of these texts", .placeholder = "TEXT"}});
  // clang-format on
}

std::string ConstraintSpec::given() const {
  std::vector<std::string> flags;
  if (!json_schema.empty()) flags.push_back(spell("json-schema"));
  if (regex) flags.push_back(spell("regex"));
  if (!choices.empty()) flags.push_back(spell("choice"));
  if (flags.size() > 1) throw InputError("{} and {} are alternatives; give one", flags[0], flags[1]);
  return flags.empty() ? "" : flags[0];
}

ReplyMasks::ReplyMasks(const ConstraintSpec& spec, const data::TextFormat& format, bool raw) {
  using text::ReasoningBlock;
  const std::string place = spec.given();
  if (place.empty()) return;
  text::ContentConstraint content = text::ChoiceConstraint{spec.choices};
  if (spec.regex) content = text::RegexConstraint{*spec.regex};
  if (!spec.json_schema.empty()) content = text::SchemaConstraint{read_json(spec.json_schema)};
  const bool is_chat = format.chat_template && !raw;
  rules_.emplace(format.tokenizer,
                 is_chat ? format.chat_template->reply_syntax(/*with_tools=*/false) : text::ReplySyntax());
  for (const ReasoningBlock block : {ReasoningBlock::kAbsent, ReasoningBlock::kOpen, ReasoningBlock::kClosed})
    masks_[block] = rules_->masks(block, content, place);
}

MakeTokenMask ReplyMasks::after(const std::vector<int32_t>& prompt) const {
  return rules_ ? masks_.at(rules_->syntax().block_after(rules_->end_of(prompt))) : MakeTokenMask();
}

}  // namespace graft::workflows
