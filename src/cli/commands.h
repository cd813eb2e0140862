// Each takes the arguments after its name and returns the exit status.
#pragma once

#include "cli/options.h"

namespace graft::cli {

int train_command(Arguments arguments);
int data_command(Arguments arguments);
int eval_command(Arguments arguments);
int generate_command(Arguments arguments);

}  // namespace graft::cli
