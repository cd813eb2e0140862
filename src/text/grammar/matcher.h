// Follows a text through a grammar, byte by byte.
//
// A position is a state, a count, and the position to return to when the state's rule ends. A text may lead to several.
// Each set of positions gets a number when it is first reached, and its step on each byte is remembered, so the matcher
// is a deterministic automaton that is built only as far as it is used.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "text/grammar/grammar.h"

namespace graft::text {

class Matcher {
 public:
  using Set = int32_t;
  static constexpr Set kNowhere = 0;  // The text can't be continued to one that the grammar accepts.

  explicit Matcher(std::shared_ptr<const Grammar> grammar);

  const Grammar& grammar() const { return *grammar_; }
  Set starting_at(const std::vector<Grammar::State>& states);
  Set step(Set set, uint8_t byte) {
    const Set known = steps_[set][byte];
    return known != kUnknown ? known : find_step(set, byte);
  }
  Set step(Set set, std::string_view bytes);
  bool is_complete(Set set) const { return !sets_.key(set).empty() && sets_.key(set).front() == kFinished; }

  // What it has remembered grows with these.
  size_t sets() const { return sets_.size(); }
  // Forgets every set but this one, and returns its new number.
  Set forget_all_but(Set set);

 private:
  static constexpr Set kUnknown = -1;
  static constexpr int32_t kFinished = -1;  // The position that the first rule returns to.

  struct Position {
    Grammar::State state;
    int32_t count;
    int32_t caller;

    auto operator<=>(const Position&) const = default;
  };

  Set number_of(std::vector<int32_t> positions);
  Set closure(std::vector<Position> open);
  Set find_step(Set set, uint8_t byte);

  std::shared_ptr<const Grammar> grammar_;
  StateNumbers<Position> positions_;
  StateNumbers<std::vector<int32_t>> sets_;  // Each has the positions that can read a byte, in order.
  std::vector<std::array<Set, 256>> steps_;
};

}  // namespace graft::text
