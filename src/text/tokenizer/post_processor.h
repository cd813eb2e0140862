#pragma once

#include <cstdint>
#include <vector>

namespace graft::text {

class Node;

// All that the "post_processor" of tokenizer.json does to the ids of a single text.
struct PostProcessor {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

PostProcessor read_post_processor(const Node& node);

}  // namespace graft::text
