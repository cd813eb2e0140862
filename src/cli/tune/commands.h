// Each command takes the arguments after its name and returns the exit status.
#pragma once

#include "cli/arguments.h"

namespace graft::cli::tune {

int run_command(Arguments arguments);
int ls_command(Arguments arguments);
int cp_command(Arguments arguments);
int cat_command(Arguments arguments);
int validate_command(Arguments arguments);
int download_command(Arguments arguments);

}  // namespace graft::cli::tune
