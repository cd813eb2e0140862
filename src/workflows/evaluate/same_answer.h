#pragma once

#include <string_view>

namespace graft::workflows {

// Space around an answer is ignored. JSON objects and arrays are compared as values, so spacing and the order of keys
// don't matter either.
bool is_same_answer(std::string_view prediction, std::string_view answer);

}  // namespace graft::workflows
