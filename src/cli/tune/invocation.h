#pragma once

#include "cli/tune/torchrun.h"
#include "frontends/torchtune/config/recipe.h"

namespace graft::cli::tune {

// What follows `tune run`: [TORCHRUN-OPTIONS] RECIPE --config CONFIG [key=value | ~key]...
struct Invocation {
  TorchrunOptions torchrun;
  torchtune::Recipe recipe;
};

Invocation read_invocation(Arguments arguments);

}  // namespace graft::cli::tune
