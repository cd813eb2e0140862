// A container's `resources`, as the SDK writes them and the controller reads them.
#pragma once

#include "jobs/document.h"

namespace graft::jobs {

// Builds `resources` from amounts such as {"gpu": "1", "memory": "8Gi"}. The requests equal the limits.
Json resource_requirements(const Pairs& per_node);

int64_t gpus_in(const Json& resources);
int64_t cpus_in(const Json& resources);  // Rounded up.

struct Device {
  std::string kind = "Unknown";
  std::string count = "Unknown";
};

Device device_of(const Json& resources);

}  // namespace graft::jobs
