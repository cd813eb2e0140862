// The keys that say what a recipe optimises: its losses, and its teacher or reference model.
#pragma once

#include "frontends/torchtune/config/recipe.h"
#include "frontends/torchtune/config/section.h"

namespace graft::torchtune {

void read_losses(Section& root, Recipe& recipe);

}  // namespace graft::torchtune
