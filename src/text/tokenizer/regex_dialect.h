// Translates the regular expressions of tokenizer.json for PCRE2.
#pragma once

#include <string>
#include <string_view>

namespace graft::text {

// Rewrites a pattern for Oniguruma, the engine of `tokenizers`, so that it means the same to PCRE2. Throws an
// InputError for syntax on which the two differ and that has no translation here. `compiles` tests whether PCRE2
// accepts a fragment of syntax.
std::string to_pcre2(std::string_view pattern, bool (*compiles)(const std::string&));

}  // namespace graft::text
