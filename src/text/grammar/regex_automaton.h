// Compiles a regular expression to an automaton.
//
// JSON Schema's patterns are ECMAScript's, but most validators run them as Python's. The two disagree on \d, \w, \s and
// the dot outside ASCII, and there the automaton takes only what both would match.
#pragma once

#include "text/grammar/automaton.h"

namespace graft::text {

enum class RegexMatch { kWhole, kAnywhere };

// Throws an InputError that names what no automaton can do, such as a look-ahead or a back-reference.
Automaton regex_automaton(std::string_view pattern, RegexMatch match, Budget& budget);

// Returns the pattern of one of JSON Schema's string formats, which matches whole texts, or "" if it is unknown.
std::string format_pattern(std::string_view format);

}  // namespace graft::text
