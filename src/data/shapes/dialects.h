// The many ways of writing a chat, brought to the one that templates expect.
#pragma once

#include <vector>

#include "data/shapes/fields.h"
#include "data/shapes/ignored_columns.h"
#include "text/chat/chat.h"

namespace graft::data {

struct Conversation {
  // How a row of one prompt and its answer is given to a model that has no chat template.
  enum class Joining {
    kNeedsTemplate,  // The row is not a single prompt and answer.
    kAsWritten,      // A completion continues its prompt.
    kOnNewLine,
  };

  text::Chat chat;
  std::vector<text::AnswerMask> masks;  // For each assistant turn.
  Joining joining = Joining::kNeedsTemplate;
  std::string trained_prompt_mark;  // A key, if there is one, by which a turn that is no answer asks to be trained.

  void add_turn(std::string_view role, std::string content);
  // A list of turns or of rounds in any dialect, one turn, or either as a JSON string.
  void add_turns(const Field& turns, const IgnoredColumns& ignored = {});
  void set_tools(const Field& tools);
  // Adds to the template's arguments. `field` is an object, or one as a JSON string.
  void add_arguments(const Field& field);
};

}  // namespace graft::data
