#pragma once

#include <ATen/ops/tensor.h>

#include "parallel/group.h"
#include "parallel/launch.h"
#include "workflows/stop.h"

namespace graft::workflows {

// What the program supplies to a workflow that runs on every rank.
struct Host {
  parallel::Launch launch;
  parallel::Groups groups;
  ListenForStop listen_for_stop = never_stop;
};

// An all-reduce of one number. Every rank of the group must call it.
inline int64_t max_over_ranks(int64_t value, const parallel::Group& group) {
  const at::Tensor values = at::tensor(value);
  group.all_reduce_max(values);
  return values.item<int64_t>();
}

inline int64_t min_over_ranks(int64_t value, const parallel::Group& group) { return -max_over_ranks(-value, group); }

}  // namespace graft::workflows
