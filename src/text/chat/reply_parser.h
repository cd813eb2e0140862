// Splits a reply into reasoning, content and tool calls while it streams.
#pragma once

#include <span>

#include "text/chat/call_parser.h"

namespace graft::text {

struct ReplyParts {
  std::string reasoning, content;
  std::vector<ToolCall> calls;
};

// The parts don't depend on how the text is cut. Text that may turn out to be a marker is held back, and calls are held
// until the reply ends. Calls that are malformed or unfinished stay in the content, so that nothing is lost.
class ReplyParser {
 public:
  // `tools` is null if calls aren't to be looked for. It and `syntax` must outlive the parser.
  ReplyParser(const ReplySyntax& syntax, std::string_view prompt, const Json& tools);

  // Each of these appends what has become certain to `parts`.
  void add(std::string_view text, ReplyParts& parts);
  void finish(ReplyParts& parts);

 private:
  enum class Section { kStart, kReasoning, kAfterReasoning, kContent, kCalls };

  bool step(ReplyParts& parts);
  bool start_section();
  bool read_reasoning(ReplyParts& parts);
  bool read_content(ReplyParts& parts);
  void read_calls(ReplyParts& parts);
  Match match_at(size_t at, std::string_view marker, size_t& end) const;
  void enter(Section section, size_t consumed, std::string_view space);
  void release(size_t size, std::string& into);

  const ReplySyntax* syntax_;
  const Json* tools_;
  std::span<const CallSyntax> calls_;
  Section section_ = Section::kStart;
  std::string held_;
  std::string_view space_;  // The white space that the last marker may still be followed by.
  bool has_reasoning_ = false, has_content_ = false;
  bool is_finished_ = false;
};

}  // namespace graft::text
