// Who holds which slot of the recurrent states, and which slots are snapshots of a cached prefix.
//
// A recurrent state can't be rewound. So a prefix can be reused only up to a page after which the state was copied.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace graft::infer {

class StatePool {
 public:
  explicit StatePool(int64_t size) : size_(size) {}

  int64_t size() const { return size_; }
  int64_t available() const { return size_ - ever_used_ + std::ssize(free_) + std::ssize(snapshots_); }

  // Call it before planning each step. A snapshot that a step reads or writes keeps its slot until the next.
  void begin_step() { ++step_; }
  // Takes a free slot, or else that of the least recently used snapshot.
  std::optional<int64_t> take();
  void release(int64_t slot) { free_.push_back(slot); }

  // A prefix is named by the serial number of its last page: see PagePool::publish.
  // Returns the slot of its snapshot, if an earlier step wrote one.
  std::optional<int64_t> find_snapshot(uint64_t serial);
  // Returns the slot that this step must write the snapshot to, unless there is one already or no slot can be had.
  std::optional<int64_t> add_snapshot(uint64_t serial);

 private:
  struct Snapshot {
    int64_t slot;
    int64_t written, last_used;  // These are numbers of steps.
  };

  int64_t size_;
  int64_t ever_used_ = 0;  // The memory of the slots from here on hasn't been touched.
  int64_t step_ = 0;
  std::vector<int64_t> free_;
  std::map<uint64_t, Snapshot> snapshots_;
};

}  // namespace graft::infer
