#pragma once

#include <string>
#include <string_view>

namespace graft::text {

// Rewrites a pattern of Oniguruma, the engine of `tokenizers`, so that it means the same to PCRE2. Syntax on which
// the two differ and that has no translation here is an InputError. `compiles` asks PCRE2 whether it knows a
// piece of syntax.
std::string to_pcre2(std::string_view pattern, bool (*compiles)(const std::string&));

}  // namespace graft::text
