// Rejects a huge prompt before it is tokenised.
#pragma once

#include "text/tokenizer/tokenizer.h"

namespace graft::server {

// Whether `text` has far more than `most_tokens`. This avoids tokenising it whole, which can take 35 times its size in
// memory; the work is proportional to `most_tokens`. It returns false for a text near the limit, which the caller must
// tokenise to be sure.
bool is_far_too_long(std::string_view text, const text::Tokenizer& tokenizer, int64_t most_tokens);

}  // namespace graft::server
