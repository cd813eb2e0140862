// Copies and edits a model's tokenizer and chat template files, which are saved with every run and export.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace graft::text {

struct TextEdits {
  std::vector<std::string> added_tokens;    // Those that the tokenizer already has as one token are left as they are.
  std::string pad_token;                    // Added if it is new. Empty keeps the folder's pad token.
  std::vector<std::string> special_tokens;  // Like `added_tokens`, and also marked special.
  // If either is set, the two replace all of the folder's templates.
  std::optional<std::string> chat_template;
  std::optional<std::string> tool_use_template;
  std::string system;  // See TemplateFiles::system. Empty keeps the folder's.

  bool empty() const {
    return added_tokens.empty() && pad_token.empty() && special_tokens.empty() && !chat_template &&
           !tool_use_template && system.empty();
  }
};

// Copies the tokenizer and template files of `from` into the folder `to`, applying `edits` so that transformers and
// Graft both read the same result.
void copy_text_files(const fs::path& from, const fs::path& to, const TextEdits& edits = {});

// Returns a checksum of the names and contents of those files, or 0 for a folder that has none.
uint64_t text_files_checksum(const fs::path& folder);

}  // namespace graft::text
