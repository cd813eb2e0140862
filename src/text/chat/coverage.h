// Checks that a template wrote the parts of a chat that it was given.
#pragma once

#include <vector>

#include "text/chat/conversation.h"

namespace graft::text {

class Coverage {
 public:
  // `place` is the template's, and opens the messages.
  Coverage(const Chat& chat, const Conversation& conversation, std::string_view place);

  // Notes the parts that a rendering of the conversation has.
  void add(const jinja::Text& text);
  // Notes that a message was written in full by other means.
  void add_message(size_t index);
  // Throws an InputError if no rendering had the tools, the documents, a system turn, or one of the messages in
  // [first, end). What an assistant reasoned or said on its way to a tool call may be missing: templates leave that
  // out of earlier turns on purpose.
  void require(size_t first, size_t end) const;

 private:
  const Chat& chat_;
  const Conversation& conversation_;
  std::string_view place_;
  std::vector<bool> written_;  // For each part.
};

// Whether `text` has all of the parts of this kind of message `index`, white space aside.
bool writes_in_full(const Conversation& conversation, const jinja::Text& text, size_t index, ChatPart::Kind kind);

// Throws the InputError for a part of a chat that the template can't write.
[[noreturn]] void refuse_lost_part(std::string_view place, std::string_view what, std::string_view or_else = "");

}  // namespace graft::text
