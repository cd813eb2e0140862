// Checks that a template wrote every part of a chat that it was given, so that no data is dropped silently.
#pragma once

#include <vector>

#include "text/chat/conversation.h"

namespace graft::text {

class Coverage {
 public:
  // `place` names the template in error messages.
  Coverage(const Chat& chat, const Conversation& conversation, std::string_view place);

  // Marks the parts that appear in this rendering of the conversation as written.
  void add(const jinja::Text& text);
  // Marks all of a message as written, when the caller has checked it in another way.
  void add_message(size_t index);
  // Throws an InputError if the tools, the documents, a system turn, or a message in [first, end) appeared in no
  // rendering. An assistant's reasoning, and its text beside a tool call, may be missing: templates leave those out of
  // earlier turns on purpose.
  void require(size_t first, size_t end) const;

 private:
  const Chat& chat_;
  const Conversation& conversation_;
  std::string_view place_;
  std::vector<bool> written_;  // Indexed by origin.
};

// Whether `text` contains in full, apart from white space, every part of message `index` that is of this kind.
bool writes_in_full(const Conversation& conversation, const jinja::Text& text, size_t index, ChatPart::Kind kind);

// Throws the InputError for a part of a chat that the template can't write.
[[noreturn]] void refuse_lost_part(std::string_view place, std::string_view what, std::string_view or_else = "");

}  // namespace graft::text
