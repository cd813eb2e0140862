// Tokenizers come with downloaded models and can't be trusted, so a small file must not cost much time or memory.
// docs/limits.md lists these limits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace graft::text {

constexpr size_t kMaxSteps = 1000;        // Steps in a normaliser or pre-tokenizer. Each may copy the text.
constexpr size_t kMaxFramingIds = 1000;   // Ids that a post-processor adds.
constexpr size_t kMaxRankedBytes = 4096;  // Bytes of a token in tokenizer.model: finding merges is quadratic.
constexpr size_t kMaxGrowth = 32;         // How much longer a text may get. NFKD needs at most 11 times.

// Limits on matching a regular expression from one position. Real patterns take a few steps for each byte of a run of
// spaces.
constexpr uint64_t kMatchSteps = 1'000'000;
constexpr uint64_t kMatchStepsPerByte = 32;
constexpr uint32_t kMatchHeapKiB = 1 << 20;

// Stops a chain of steps from growing a text exponentially, as it could if each doubled it.
inline void check_growth(size_t before, size_t after) {
  constexpr size_t kAlwaysAllowed = 1024;
  if (after <= kAlwaysAllowed + kMaxGrowth * before) return;
  throw InputError("the tokenizer makes a text over {} times as long; check its Replace, Prepend and Metaspace steps",
                   kMaxGrowth);
}

}  // namespace graft::text
