// Finds each answer of a chat as the model must write it when it is served: the text after the generation prompt, up to
// and including a stop token.
#pragma once

#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/turn_format.h"

namespace graft::text {

// `chat` must already be in the template's MessageStyle. `masks` has an entry for each of its assistant turns.
TrainingText find_answers(const Renderer& renderer, const TurnFormat& format, const Chat& chat,
                          const std::vector<AnswerMask>& masks);

}  // namespace graft::text
