// The options between `tune run` and the recipe.
#pragma once

#include "base/process.h"
#include "cli/arguments.h"

namespace graft::cli::tune {

struct TorchrunOptions {
  size_t words = 0;  // The number of arguments that these options took.
  Variables given;   // Each value is under its option's variable, such as PET_NNODES for --nnodes.

  static TorchrunOptions read(Arguments arguments);

  // The variables to set so that parallel::start_local_ranks does what torchrun would. Options win over `inherited`.
  Variables for_launcher(Variables inherited) const;
};

}  // namespace graft::cli::tune
