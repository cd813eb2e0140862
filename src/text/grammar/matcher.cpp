#include "text/grammar/matcher.h"

#include <algorithm>
#include <set>

namespace graft::text {
namespace {

// A recursive schema with overlapping alternatives can double the positions at each level. Those beyond this many are
// dropped, which only narrows the choice: each position that is kept still leads to a valid reply.
constexpr size_t kMostPositions = 1 << 14;

}  // namespace

Matcher::Matcher(std::shared_ptr<const Grammar> grammar) : grammar_(std::move(grammar)) { number_of({}); }

Matcher::Set Matcher::number_of(std::vector<int32_t> positions) {
  std::ranges::sort(positions);
  const Set set = sets_(std::move(positions));
  if (set == std::ssize(steps_)) steps_.emplace_back().fill(set == kNowhere ? kNowhere : kUnknown);
  return set;
}

Matcher::Set Matcher::closure(std::vector<Position> open) {
  using enum Grammar::Edge::Kind;
  std::set<Position> seen;
  std::set<int32_t> reached;
  while (!open.empty() && reached.size() < kMostPositions) {
    const Position position = open.back();
    open.pop_back();
    if (!seen.insert(position).second) continue;
    const auto [state, count, caller] = position;
    if (grammar_->accepts[state] && caller == kFinished) reached.insert(kFinished);
    if (grammar_->accepts[state] && caller != kFinished) open.push_back(positions_.key(caller));
    for (const auto& [kind, target, low, high] : grammar_->edges[state]) {
      if (kind == kBytes) reached.insert(positions_(position));
      if (kind == kEmpty) open.push_back({target, count, caller});
      if (kind == kAtLeast && count >= low) open.push_back({target, 0, caller});
      if (kind == kCall) open.push_back({low, 0, positions_({target, count, caller})});
      if (kind == kCount && high == Grammar::kUnbounded)
        open.push_back({target, count < low ? count + 1 : count, caller});
      if (kind == kCount && count < high) open.push_back({target, count + 1, caller});
    }
  }
  return number_of({reached.begin(), reached.end()});
}

Matcher::Set Matcher::starting_at(const std::vector<Grammar::State>& states) {
  std::vector<Position> open;
  open.reserve(states.size());
  for (const Grammar::State state : states) open.push_back({state, 0, kFinished});
  return closure(std::move(open));
}

// The step is the same for all the neighbouring bytes that the same edges take, so those are filled in too.
Matcher::Set Matcher::find_step(Set set, uint8_t byte) {
  std::vector<Position> open;
  int32_t first = 0, last = UINT8_MAX;
  for (const int32_t member : sets_.key(set)) {
    if (member == kFinished) continue;
    const auto [state, count, caller] = positions_.key(member);
    for (const auto& [kind, target, low, high] : grammar_->edges[state]) {
      if (kind != Grammar::Edge::Kind::kBytes) continue;
      if (low <= byte && byte <= high) open.push_back({target, count, caller});
      first = std::max(first, byte > high ? high + 1 : byte >= low ? low : 0);
      last = std::min(last, byte < low ? low - 1 : byte <= high ? high : UINT8_MAX);
    }
  }
  const Set next = closure(std::move(open));
  std::fill(steps_[set].begin() + first, steps_[set].begin() + last + 1, next);
  return next;
}

Matcher::Set Matcher::step(Set set, std::string_view bytes) {
  for (const char byte : bytes) set = step(set, static_cast<uint8_t>(byte));
  return set;
}

Matcher::Set Matcher::forget_all_but(Set set) {
  Matcher fresh(grammar_);
  std::map<int32_t, int32_t> renumbered = {{kFinished, kFinished}};
  std::vector<int32_t> members;
  for (const int32_t member : sets_.key(set)) {
    std::vector<int32_t> callers;
    for (int32_t next = member; !renumbered.contains(next); next = positions_.key(next).caller) callers.push_back(next);
    for (; !callers.empty(); callers.pop_back()) {
      Position position = positions_.key(callers.back());
      position.caller = renumbered.at(position.caller);
      renumbered[callers.back()] = fresh.positions_(position);
    }
    members.push_back(renumbered.at(member));
  }
  *this = std::move(fresh);
  return number_of(std::move(members));
}

}  // namespace graft::text
