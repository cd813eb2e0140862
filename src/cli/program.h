#pragma once

#include "cli/arguments.h"

namespace graft::cli {

// The body of `main`. It calls `dispatch`, and turns whatever that throws into one message and an exit status.
int run_program(int (*dispatch)(Arguments), int argc, char** argv);

}  // namespace graft::cli
