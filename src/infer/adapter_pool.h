// Decides which adapters are in memory.
#pragma once

#include <list>

#include "infer/engine.h"
#include "infer/model.h"

namespace graft::infer {

// Keeps the most recently used adapters loaded. Names with the same content share one.
class AdapterPool {
 public:
  AdapterPool(Model& model, int64_t capacity) : model_(model), capacity_(capacity) {}

  bool is_full() const { return std::ssize(loaded_) >= capacity_; }
  // Loads the adapter if it isn't loaded, if need be in place of the least recently used that isn't `in_use`.
  void require(const std::shared_ptr<const AdapterVersion>& adapter, const std::set<uint64_t>& in_use);
  void touch(const std::set<uint64_t>& used);
  // Unloads those that have been removed or replaced, unless they are `in_use`.
  void drop_orphans(const std::set<uint64_t>& in_use);
  void report(Statistics& statistics) const;

 private:
  struct Loaded {
    uint64_t fingerprint;
    std::weak_ptr<const AdapterVersion> version;
  };

  Model& model_;
  int64_t capacity_;
  std::list<Loaded> loaded_;  // The least recently used first.
  int64_t loads_ = 0, evictions_ = 0;
};

}  // namespace graft::infer
