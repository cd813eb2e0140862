// The "post_processor" of tokenizer.json, which adds tokens such as BOS.
#pragma once

#include <cstdint>
#include <vector>

namespace graft::text {

class Node;

// For a single text, a post-processor only adds these ids before and after it.
struct PostProcessor {
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

PostProcessor read_post_processor(const Node& node);

}  // namespace graft::text
