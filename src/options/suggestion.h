#pragma once

#include <string>
#include <vector>

namespace graft {

// Returns "; did you mean X?" for the name that is nearest to a misspelt `word`, or "" if none is near.
std::string suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix = "");

}  // namespace graft
