// The block that nearly every family has: a mixer of tokens, and then a mixer of channels.
#pragma once

#include "model/config.h"

namespace graft::model::families {

// Adds a stage for each pair of the block's BlockParts of which it has one or both.
void load_transformer_block(BlockLoader& block);

}  // namespace graft::model::families
