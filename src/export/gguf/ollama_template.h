// Translates a chat template to Go's template language, which is all that Ollama reads.
#pragma once

#include "text/chat/chat_template.h"

namespace graft::exporting::gguf {

// The template is learned by rendering sample chats, so it needn't be a known one. Returns nothing unless it puts fixed
// text around each turn, and has a place for a system prompt. `added_bos` is the token that Ollama itself puts before
// every prompt, if any.
std::optional<std::string> ollama_template(const text::ChatTemplate& chat_template, std::string_view added_bos);

// Returns a Go string literal, which can also stand between a Modelfile's triple quotes.
std::string go_literal(std::string_view text);

}  // namespace graft::exporting::gguf
