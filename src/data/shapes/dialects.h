// Converts the many ways of writing a chat to the messages that chat templates expect.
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
    kPlainText,  // It is one text in two parts, so it gets no template even if the model has one.
  };

  text::Chat chat;
  std::vector<text::AnswerMask> masks;  // There is one for each assistant turn.
  Joining joining = Joining::kNeedsTemplate;
  std::string trained_prompt_mark;  // The key, if any, that marks a turn other than the assistant's as trained.

  void add_turn(std::string_view role, std::string content);
  // `turns` is one turn, or a list of turns or of question-and-answer rounds in any dialect. It may be a JSON string.
  void add_turns(const Field& turns, const IgnoredColumns& ignored = {});
  void set_tools(const Field& tools);
  // Adds to the template's arguments. `field` is an object, or one as a JSON string.
  void add_arguments(const Field& field);
};

}  // namespace graft::data
