#pragma once

#include <cstdint>
#include <vector>

namespace graft::data {

inline constexpr int32_t kIgnored = -100;

// One row as it is trained.
struct Example {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // Unshifted: labels[i] is predicted from ids[0..i). labels[0] is always kIgnored.

  int64_t size() const { return static_cast<int64_t>(ids.size()); }
  int64_t trained_tokens() const {
    int64_t count = 0;
    for (const int32_t label : labels) count += label != kIgnored ? 1 : 0;
    return count;
  }
};

}  // namespace graft::data
