// Deterministic automata over Unicode code points. They describe the strings and numbers that a constraint allows.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace graft::text {

// Bounds the time and memory that compiling one constraint takes. A unit is about one state or edge that is visited.
class Budget {
 public:
  static constexpr size_t kUnits = 3'000'000;

  Budget() = default;
  explicit Budget(size_t units) : units_(units) {}

  void spend(size_t units = 1) {
    spent_ += units;
    if (spent_ > units_) throw InputError("is too large to enforce; simplify it, or lower its counts");
  }

 private:
  size_t units_ = kUnits;
  size_t spent_ = 0;
};

inline constexpr char32_t kLastCodePoint = 0x10FFFF;

struct CharRange {
  char32_t first, last;

  auto operator<=>(const CharRange&) const = default;
};

// Its ranges are sorted, and neither overlap nor touch.
using CharSet = std::vector<CharRange>;

CharSet normalized(std::vector<CharRange> ranges);
CharSet complement(const CharSet& set);
CharSet intersection(const CharSet& left, const CharSet& right);

// Throws an InputError unless the text is valid UTF-8.
std::u32string code_points(std::string_view text);
std::string utf8_of(char32_t code_point);

struct Automaton {
  struct Edge {
    CharRange range;
    int32_t target;
  };
  struct State {
    std::vector<Edge> edges;  // Their ranges are sorted, and don't overlap.
    bool accepts = false;
  };

  std::vector<State> states;  // The first is the start.

  static Automaton of_length(int64_t least, std::optional<int64_t> most, Budget& budget);
  static Automaton of_anything_but(const std::vector<std::string>& words, Budget& budget);
  // The texts that end where `marker` first does, and those that don't hold it.
  static Automaton through(std::string_view marker, Budget& budget);
  static Automaton without(std::string_view marker, Budget& budget);
  // Finds the states that `step` reaches from `start` on the characters of `alphabet`, which is sorted. `step` returns
  // nothing for a character that can't come next.
  template <class Key, class Step, class Accepts>
  static Automaton explore(const Key& start, std::string_view alphabet, const Step& step, const Accepts& accepts,
                           Budget& budget);

  Automaton intersected(const Automaton& other, Budget& budget) const;
  bool matches(std::string_view text) const;
};

// Numbers an automaton's states in the order in which their keys are first met.
template <class Key>
class StateNumbers {
 public:
  int32_t operator()(Key key) {
    const auto [entry, is_new] = numbers_.try_emplace(std::move(key), static_cast<int32_t>(keys_.size()));
    if (is_new) keys_.push_back(&entry->first);
    return entry->second;
  }
  size_t size() const { return keys_.size(); }
  const Key& key(size_t number) const { return *keys_[number]; }

 private:
  std::map<Key, int32_t> numbers_;
  std::vector<const Key*> keys_;
};

template <class Key, class Step, class Accepts>
Automaton Automaton::explore(const Key& start, std::string_view alphabet, const Step& step, const Accepts& accepts,
                             Budget& budget) {
  Automaton made;
  StateNumbers<Key> numbers;
  for (numbers(start); made.states.size() < numbers.size();) {
    budget.spend(alphabet.size());
    const Key& key = numbers.key(made.states.size());
    State& state = made.states.emplace_back(State{.accepts = accepts(key)});
    for (const char letter : alphabet) {
      const auto code = static_cast<char32_t>(letter);
      if (const std::optional<Key> next = step(key, letter)) state.edges.push_back({{code, code}, numbers(*next)});
    }
  }
  return made;
}

}  // namespace graft::text
