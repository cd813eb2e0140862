// A model's tokenizer and chat template as files, which travel with every run and export.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace graft::text {

struct TextEdits {
  std::vector<std::string> added_tokens;    // Those that the tokenizer already has as one token are left as they are.
  std::string pad_token;                    // Added if need be. Empty keeps the folder's.
  std::vector<std::string> special_tokens;  // Added if need be, like `added_tokens`, and marked special.
  // If either is set, the two replace all of the folder's templates.
  std::optional<std::string> chat_template;
  std::optional<std::string> tool_use_template;
  std::string system;  // See TemplateFiles::system. Empty keeps the folder's.

  bool empty() const {
    return added_tokens.empty() && pad_token.empty() && special_tokens.empty() && !chat_template &&
           !tool_use_template && system.empty();
  }
};

// Copies whichever of the files `from` has into the folder `to`, so that transformers and Graft read the same there.
void copy_text_files(const fs::path& from, const fs::path& to, const TextEdits& edits = {});

// Equal for folders whose files are equal, and 0 for one that has none.
uint64_t text_files_checksum(const fs::path& folder);

}  // namespace graft::text
