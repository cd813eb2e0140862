// An answer as the model must write it when it is served: after the prompt for it, and up to a token that stops it.
#pragma once

#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/turn_format.h"

namespace graft::text {

// `chat` is in the template's style, and `masks` has an entry for each of its assistant turns.
TrainingText find_answers(const Renderer& renderer, const TurnFormat& format, const Chat& chat,
                          const std::vector<AnswerMask>& masks);

}  // namespace graft::text
