// The options that constrain generated replies.
#pragma once

#include <map>

#include "data/text_format.h"
#include "options/option.h"
#include "text/grammar/reply_rules.h"

namespace graft::workflows {

struct ConstraintSpec {
  std::string json_schema;  // A file.
  std::optional<std::string> regex;
  std::vector<std::string> choices;

  void declare(Options& options);
  // Returns the flag of the constraint that was given, or nothing. Throws an InputError if several were.
  std::string given() const;
};

// The masks for a model's replies under a ConstraintSpec.
class ReplyMasks {
 public:
  ReplyMasks() = default;  // This leaves replies free.
  // Throws an InputError if the constraint can't be enforced. Prompts are chats unless `raw`.
  ReplyMasks(const ConstraintSpec& spec, const data::TextFormat& format, bool raw);

  // Returns an empty function if there is no constraint.
  MakeTokenMask after(const std::vector<int32_t>& prompt) const;

 private:
  std::optional<text::ReplyRules> rules_;
  std::map<text::ReasoningBlock, MakeTokenMask> masks_;
};

}  // namespace graft::workflows
