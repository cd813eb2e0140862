// What a model needs to read text: its tokenizer, its chat template and its stop tokens.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::data {

struct TextFormat {
  // What a template's text may depend on, besides the chat.
  enum class Clock { kNone, kDate, kTime };

  // `model_stops` are the tokens at which the model's configuration says that generation stops.
  TextFormat(text::Tokenizer its_tokenizer, const text::TemplateFiles& templates,
             std::vector<int32_t> model_stops = {});
  // Sets files_checksum. `folder` is where the tokenizer and the templates were loaded from.
  void note_files_in(const fs::path& folder);

  text::Tokenizer tokenizer;
  std::optional<text::ChatTemplate> chat_template;
  std::string system;                   // The default system prompt, for a model with no template to supply it.
  std::vector<int32_t> stops;           // Every token that ends a reply: the model's, EOS and the template's. Sorted.
  std::vector<std::string> stop_texts;  // The texts of the stop tokens that are added tokens.
  std::optional<uint64_t> files_checksum;  // Hashes the source files. Without it, no tokens are cached.
  Clock clock = Clock::kNone;
  std::string date;  // See TemplateFiles::date.
};

std::string local_date();  // YYYY-MM-DD

// Returns the ids of the prompt for the next assistant turn. Training puts exactly these before each answer. Throws an
// InputError if a part of the chat would be left out. `check_text` sees the text before it is tokenised, and may throw.
std::vector<int32_t> encode_prompt(const TextFormat& format, text::Chat chat,
                                   const std::function<void(std::string_view)>& check_text = {});

}  // namespace graft::data
