#include "text/tokenizer/merges.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace graft::text {
namespace {

// Scanning is quadratic but allocates nothing, and nearly every word is shorter than this.
constexpr size_t kMostScanned = 48;

}  // namespace

Merges::Merges(size_t capacity) : rules_(std::bit_ceil(2 * capacity + 1)) {}

size_t Merges::slot_of(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const size_t mask = rules_.size() - 1;
  size_t at = ((static_cast<uint64_t>(left) << 24 | right) * kGoldenRatio >> 38) & mask;
  while (rules_[at].rank != kNoRank && (rules_[at].left != left || rules_[at].right != right)) at = (at + 1) & mask;
  return at;
}

void Merges::add(int32_t left, int32_t right, int32_t merged) {
  rules_[slot_of(left, right)] = {left, right, merged, next_rank_++};
}

void Merges::apply(std::vector<Symbol>& symbols) const {
  if (symbols.size() < 2) return;
  symbols.size() <= kMostScanned ? apply_by_scanning(symbols) : apply_by_heap(symbols);
}

void Merges::apply_by_scanning(std::vector<Symbol>& symbols) const {
  std::array<const Rule*, kMostScanned> matching;  // The rule for each symbol and the next.
  size_t pairs = symbols.size() - 1;
  for (size_t at = 0; at < pairs; ++at) matching[at] = &rule(symbols[at], symbols[at + 1]);
  while (pairs > 0) {
    const size_t best =
        std::ranges::min_element(matching.data(), matching.data() + pairs, {}, &Rule::rank) - matching.data();
    if (matching[best]->rank == kNoRank) return;
    symbols[best] = {matching[best]->merged, symbols[best].begin, symbols[best + 1].end};
    symbols.erase(symbols.begin() + best + 1);
    std::shift_left(matching.data() + best, matching.data() + pairs--, 1);
    if (best > 0) matching[best - 1] = &rule(symbols[best - 1], symbols[best]);
    if (best < pairs) matching[best] = &rule(symbols[best], symbols[best + 1]);
  }
}

void Merges::apply_by_heap(std::vector<Symbol>& symbols) const {
  // A doubly linked list over the symbols. An index of `count` or more marks either end.
  const auto count = static_cast<uint32_t>(symbols.size());
  std::vector<uint32_t> previous(count);
  std::vector<uint32_t> next(count);
  std::iota(previous.begin(), previous.end(), ~0U);
  std::iota(next.begin(), next.end(), 1U);

  using Candidate = std::pair<uint32_t, uint32_t>;  // A rule's rank, and the index of its left symbol.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](uint32_t left) {
    if (left >= count || next[left] >= count) return;
    const uint32_t rank = rule(symbols[left], symbols[next[left]]).rank;
    if (rank != kNoRank) candidates.emplace(rank, left);
  };
  for (uint32_t left = 0; left < count; ++left) offer(left);

  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const uint32_t right = next[left];
    if (symbols[left].id == kNoToken || right >= count) continue;
    const Rule& matching = rule(symbols[left], symbols[right]);
    if (matching.rank != rank) continue;  // The entry is stale: one of the two has merged since.
    symbols[left] = {matching.merged, symbols[left].begin, symbols[right].end};
    symbols[right].id = kNoToken;
    next[left] = next[right];
    if (next[left] < count) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  std::erase_if(symbols, [](const Symbol& symbol) { return symbol.id == kNoToken; });
}

}  // namespace graft::text
