// A tokenizer's tokens by their bytes, so that a grammar rules out all those with a given start at once.
#pragma once

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

struct TokenTrie {
  // The nodes are in depth-first order, without the root.
  struct Node {
    int32_t after_subtree = 0;  // The index of the first node that doesn't continue this one.
    int32_t token = -1;         // The token that ends here, if any.
    uint16_t depth = 0;         // 0 for a first byte.
    uint8_t byte = 0;
  };

  // Special tokens are left out, but for those whose text `markers` holds.
  TokenTrie(const Tokenizer& tokenizer, std::string_view markers);

  std::vector<std::string> bytes;  // By token. They are empty for one that is left out.
  std::vector<Node> nodes;
  std::vector<std::pair<int32_t, int32_t>> aliases;  // A token that has no node, and the one with the same bytes.
  size_t longest = 0;
};

}  // namespace graft::text
