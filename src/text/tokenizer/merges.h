// The merge rules of a byte-pair encoding, and the algorithm that applies them.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "text/tokenizer/token_table.h"

namespace graft::text {

// A token while a word is being merged, and the bytes of the word that it covers.
struct Symbol {
  int32_t id;
  uint32_t begin;
  uint32_t end;
};

class Merges {
 public:
  // Holds up to `capacity` rules.
  explicit Merges(size_t capacity = 0);

  // Each rule ranks after those added before it.
  void add(int32_t left, int32_t right, int32_t merged);
  // Merges adjacent symbols until no rule applies, taking the lowest rank first, and the leftmost among equals.
  void apply(std::vector<Symbol>& symbols) const;

 private:
  static constexpr uint32_t kNoRank = std::numeric_limits<uint32_t>::max();
  struct Rule {
    int32_t left = kNoToken;
    int32_t right = kNoToken;
    int32_t merged = kNoToken;
    uint32_t rank = kNoRank;
  };

  size_t slot_of(int32_t left, int32_t right) const;
  const Rule& rule(const Symbol& left, const Symbol& right) const { return rules_[slot_of(left.id, right.id)]; }
  void apply_by_scanning(std::vector<Symbol>& symbols) const;
  void apply_by_heap(std::vector<Symbol>& symbols) const;

  std::vector<Rule> rules_;  // A hash table with open addressing.
  uint32_t next_rank_ = 0;
};

}  // namespace graft::text
