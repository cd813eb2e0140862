#include "infer/state_pool.h"

#include <algorithm>

namespace graft::infer {

std::optional<int64_t> StatePool::take() {
  if (!free_.empty()) {
    const int64_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  if (ever_used_ < size_) return ever_used_++;
  const auto oldest = std::ranges::min_element(snapshots_, {}, [](const auto& each) { return each.second.last_used; });
  if (oldest == snapshots_.end() || oldest->second.last_used == step_) return std::nullopt;
  return snapshots_.extract(oldest).mapped().slot;
}

std::optional<int64_t> StatePool::find_snapshot(uint64_t serial) {
  const auto found = snapshots_.find(serial);
  if (found == snapshots_.end() || found->second.written == step_) return std::nullopt;
  found->second.last_used = step_;
  return found->second.slot;
}

std::optional<int64_t> StatePool::add_snapshot(uint64_t serial) {
  if (snapshots_.contains(serial)) return std::nullopt;
  const std::optional<int64_t> slot = take();
  if (slot) snapshots_[serial] = {*slot, step_, step_};
  return slot;
}

}  // namespace graft::infer
