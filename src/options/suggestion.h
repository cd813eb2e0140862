// Hints for a name that isn't known.
#pragma once

#include <string>
#include <vector>

namespace graft {

// Returns "; did you mean X?" for the name that is nearest to a misspelt `word`, or "" if none is near.
std::string suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix = "");

// The same for the names of options, which may be written with - or with _. Another trainer's name for a setting, such
// as learning_rate, leads to Graft's option for it.
std::string option_suggestion(std::string_view word, const std::vector<std::string>& names,
                              std::string_view prefix = "");

}  // namespace graft
