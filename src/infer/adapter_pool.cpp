#include "infer/adapter_pool.h"

#include <malloc.h>

namespace graft::infer {

void AdapterPool::require(const std::shared_ptr<const AdapterVersion>& adapter, const std::set<uint64_t>& in_use) {
  if (const auto found = std::ranges::find(loaded_, adapter->fingerprint, &Loaded::fingerprint);
      found != loaded_.end()) {
    found->version = adapter;
    return;
  }
  if (is_full()) {
    const auto oldest =
        std::ranges::find_if(loaded_, [&](const Loaded& each) { return !in_use.contains(each.fingerprint); });
    TORCH_INTERNAL_ASSERT(oldest != loaded_.end(), "a batch has no more adapters than the pool");
    model_.unload(oldest->fingerprint);
    loaded_.erase(oldest);
    ++evictions_;
  }
  model_.load(*adapter);
  loaded_.push_back({adapter->fingerprint, adapter});
  ++loads_;
}

void AdapterPool::touch(const std::set<uint64_t>& used) {
  std::ranges::stable_partition(loaded_, [&](const Loaded& each) { return !used.contains(each.fingerprint); });
}

void AdapterPool::drop_orphans(const std::set<uint64_t>& in_use) {
  const size_t dropped = loaded_.remove_if([&](const Loaded& each) {
    const bool orphan = each.version.expired() && !in_use.contains(each.fingerprint);
    if (orphan) model_.unload(each.fingerprint);
    return orphan;
  });
  if (dropped > 0) malloc_trim(0);  // The allocator would keep the pages of the adapter's many small tensors.
}

void AdapterPool::report(Statistics& statistics) const {
  statistics.loaded_adapters = std::ssize(loaded_);
  statistics.adapter_loads = loads_;
  statistics.adapter_evictions = evictions_;
}

}  // namespace graft::infer
