#pragma once

#include "cli/arguments.h"

namespace graft::cli {

// The whole of a `main`: turns whatever `dispatch` throws into one message and an exit status.
int run_program(int (*dispatch)(Arguments), int argc, char** argv);

}  // namespace graft::cli
