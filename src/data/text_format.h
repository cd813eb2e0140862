// How a model reads text.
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

  // With the template in `folder`, which `tokenizer` was loaded from.
  static TextFormat of_folder(const fs::path& folder, const text::Tokenizer& tokenizer);

  text::Tokenizer tokenizer;
  std::optional<text::ChatTemplate> chat_template;
  std::optional<uint64_t> files_checksum;  // Of all that the two were loaded from. Without it, no tokens are cached.
  Clock clock = Clock::kNone;
};

// The ids that ask for the next assistant turn, in the form that training uses: the template with its generation
// prompt or, with no template, the turns' contents concatenated. `check_text` sees that text before it is tokenised,
// and may throw.
std::vector<int32_t> encode_prompt(const TextFormat& format, const text::Chat& chat,
                                   const std::function<void(std::string_view)>& check_text = {});

}  // namespace graft::data
