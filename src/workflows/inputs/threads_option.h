#pragma once

#include "options/option.h"

namespace graft::workflows {

inline Option threads_option(std::optional<int64_t>& threads) {
  return {.name = "threads",
          .target = &threads,
          .help = "The number of threads (default: the cores that affinity and the cgroup allow)",
          .placeholder = "N",
          .least = 1,
          .below = 4096,
          .affects_result = false};
}

}  // namespace graft::workflows
