// Runs a torchtune recipe as a fine-tuning spec, with observers that write torchtune's files and logs.
#pragma once

#include "frontends/torchtune/config/recipe.h"
#include "workflows/report.h"

namespace graft::workflows {
struct Host;
}  // namespace graft::workflows

namespace graft::torchtune {

// Every rank must call it.
workflows::Outcome run_recipe(const Recipe& recipe, const workflows::Host& host);

}  // namespace graft::torchtune
