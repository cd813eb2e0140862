// What one pass of the model computes. Rank 0 decides it, and tells the others.
#pragma once

#include <cstdint>
#include <vector>

namespace graft::infer {

// The next tokens of one sequence.
struct Chunk {
  uint64_t adapter = 0;  // The adapter's fingerprint, or 0 for the base.
  std::vector<int32_t> tokens;
  int64_t earlier = 0;         // The tokens before these, which are in the cache.
  int64_t length = 0;          // The length of the sequence so far.
  std::vector<int64_t> pages;  // From the sequence's first token to the last of these.
  // For a recurrent model, these are slots of the states, or -1. The sequence's own starts as a copy of
  // `restored_state`, or as zeros if no tokens came before, and is copied to `saved_state` afterwards.
  int64_t state = -1, restored_state = -1, saved_state = -1;
  bool scores_all = false;  // Each of these tokens gets its logits.

  bool predicts() const { return earlier + std::ssize(tokens) == length; }
  int64_t outputs() const { return scores_all ? std::ssize(tokens) : int64_t{predicts()}; }
};

// Chunks with the same adapter are neighbours.
using Step = std::vector<Chunk>;

}  // namespace graft::infer
