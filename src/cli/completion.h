#pragma once

#include "cli/arguments.h"

namespace graft::cli {

// The completion script runs `graft [COMMAND [ACTION]] --completions`. The answer has a line for each word that may
// follow: the word, its kind (command, switch, number, text or choice), and any choices.
inline bool asks_for_completions(Arguments arguments) {
  return arguments.size() == 1 && arguments[0] == "--completions";
}

void print_completions(const Options& options);

}  // namespace graft::cli
