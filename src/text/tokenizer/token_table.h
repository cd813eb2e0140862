// The vocabulary's hash table.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::text {

constexpr int32_t kNoToken = -1;
constexpr int32_t kMaxTokenId = (1 << 24) - 1;  // Ids index arrays, so a huge one would exhaust memory.

// Maps token texts to ids and back. It uses open addressing and one buffer for all the texts, so that loading makes no
// allocation for each token.
class TokenTable {
 public:
  // Holds up to `capacity` tokens.
  explicit TokenTable(size_t capacity = 0) : slots_(std::bit_ceil(2 * capacity + 1)) {}

  void add(std::string_view text, int32_t id) {
    const Extent extent{static_cast<uint32_t>(bytes_.size()), static_cast<uint32_t>(text.size())};
    Slot& slot = slots_[slot_of(text)];
    if (slot.id == kNoToken) ++count_;
    slot = {extent, id};
    bytes_ += text;
    if (id >= end_id()) extents_.resize(id + 1);
    extents_[id] = extent;
  }

  int32_t find(std::string_view text) const { return slots_[slot_of(text)].id; }
  // Returns an empty text for an id that no token has.
  std::string_view text(int32_t id) const { return id >= 0 && id < end_id() ? view(extents_[id]) : ""; }
  int32_t count() const { return count_; }
  int32_t end_id() const { return static_cast<int32_t>(extents_.size()); }

 private:
  struct Extent {
    uint32_t offset = 0;
    uint32_t size = 0;
  };
  struct Slot {
    Extent extent;
    int32_t id = kNoToken;
  };

  std::string_view view(Extent extent) const { return {bytes_.data() + extent.offset, extent.size}; }

  size_t slot_of(std::string_view text) const {
    const size_t mask = slots_.size() - 1;
    size_t at = std::hash<std::string_view>()(text) & mask;
    while (slots_[at].id != kNoToken && view(slots_[at].extent) != text) at = (at + 1) & mask;
    return at;
  }

  std::string bytes_;
  std::vector<Slot> slots_;
  std::vector<Extent> extents_;  // By id.
  int32_t count_ = 0;
};

}  // namespace graft::text
