#include "text/chat/coverage.h"

#include <algorithm>

#include "base/error.h"
#include "base/spelling.h"

namespace graft::text {

using PartKind = ChatPart::Kind;

Coverage::Coverage(const Chat& chat, const Conversation& conversation, std::string_view place)
    : chat_(chat), conversation_(conversation), place_(place), written_(conversation.parts().size()) {}

void Coverage::add(const jinja::Text& text) {
  for (const jinja::Run& run : text.runs()) {
    if (run.origin == jinja::kMixedOrigin) {  // Mixed text may contain any part, so all count as written.
      written_.assign(written_.size(), true);
    } else if (run.end > run.begin) {
      written_[run.origin] = true;
    }
  }
}

void Coverage::add_message(size_t index) {
  for (size_t origin = 0; origin < written_.size(); ++origin) {
    if (conversation_.parts()[origin].message == index) written_[origin] = true;
  }
}

void Coverage::require(size_t first, size_t end) const {
  for (size_t origin = 0; origin < written_.size(); ++origin) {
    const auto [kind, index, visible_bytes] = conversation_.parts()[origin];
    if (written_[origin] || visible_bytes == 0 || kind == PartKind::kReasoning) continue;
    if (kind == PartKind::kTools) refuse_lost_part(place_, "the tools", "tools");
    if (kind == PartKind::kDocuments) refuse_lost_part(place_, "the documents");
    const Json& message = chat_.messages[index];
    const Json role = message.value("role", Json());
    const bool is_required = index < end && (index >= first || role == "system");
    if (!is_required) continue;
    if (kind == PartKind::kToolCall) refuse_lost_part(place_, fmt::format("a tool call of message {}", index + 1));
    if (!message.contains("tool_calls"))
      refuse_lost_part(place_, fmt::format("message {}, whose role is {}", index + 1, role.dump()));
  }
}

bool writes_in_full(const Conversation& conversation, const jinja::Text& text, size_t index, PartKind kind) {
  const std::vector<ChatPart>& parts = conversation.parts();
  for (size_t origin = 0; origin < parts.size(); ++origin) {
    if (parts[origin].message != index || parts[origin].kind != kind) continue;
    size_t written = 0;
    for (const jinja::Run& run : text.runs()) {
      if (run.origin == jinja::kMixedOrigin || std::cmp_equal(run.origin, origin))
        written += count_visible_bytes(text.view().substr(run.begin, run.end - run.begin));
    }
    if (written < parts[origin].visible_bytes) return false;
  }
  return true;
}

void refuse_lost_part(std::string_view place, std::string_view what, std::string_view or_else) {
  throw InputError(
      "{}: the chat template leaves out {}. The built-in one writes tools, calls, documents and reasoning: {}{}", place,
      what, spell("chat-template", "chatml"),
      or_else.empty() ? "" : fmt::format(". To train without, use {}", spell("ignore-columns", or_else)));
}

}  // namespace graft::text
