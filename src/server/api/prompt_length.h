#pragma once

#include "text/tokenizer/tokenizer.h"

namespace graft::server {

// Whether `text` has far more than `most_tokens`, found without tokenising it whole, which can take 35 times its size
// in memory. The work is in proportion to `most_tokens`. False for a text near the limit: only all its tokens can tell.
bool is_far_too_long(std::string_view text, const text::Tokenizer& tokenizer, int64_t most_tokens);

}  // namespace graft::server
