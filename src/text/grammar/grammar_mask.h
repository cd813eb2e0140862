#pragma once

#include "base/token_mask.h"
#include "text/grammar/grammar.h"
#include "text/grammar/token_trie.h"

namespace graft::text {

// Returns what makes a mask for each reply, which allows the tokens whose bytes the grammar can go on with.
MakeTokenMask grammar_masks(Grammar grammar, std::shared_ptr<const TokenTrie> tokens);

}  // namespace graft::text
