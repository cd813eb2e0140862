#include "text/grammar/automaton.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

namespace graft::text {
namespace {

// Returns edges for every character: to its own target if it has one, and to `otherwise` if not.
std::vector<Automaton::Edge> edges_or_else(const std::map<char32_t, int32_t>& targets, int32_t otherwise) {
  std::vector<Automaton::Edge> edges;
  char32_t next = 0;
  for (const auto [letter, target] : targets) {
    if (letter > next) edges.push_back({{next, letter - 1}, otherwise});
    edges.push_back({{letter, letter}, target});
    next = letter + 1;
  }
  if (next <= kLastCodePoint) edges.push_back({{next, kLastCodePoint}, otherwise});
  return edges;
}

}  // namespace

CharSet normalized(std::vector<CharRange> ranges) {
  std::ranges::sort(ranges);
  CharSet set;
  for (const CharRange& range : ranges) {
    if (!set.empty() && range.first <= set.back().last + 1) {
      set.back().last = std::max(set.back().last, range.last);
    } else {
      set.push_back(range);
    }
  }
  return set;
}

CharSet complement(const CharSet& set) {
  CharSet gaps;
  char32_t next = 0;
  for (const CharRange& range : set) {
    if (range.first > next) gaps.push_back({next, range.first - 1});
    next = range.last + 1;
  }
  if (next <= kLastCodePoint) gaps.push_back({next, kLastCodePoint});
  return gaps;
}

CharSet intersection(const CharSet& left, const CharSet& right) {
  std::vector<CharRange> outside = complement(left);
  std::ranges::copy(complement(right), std::back_inserter(outside));
  return complement(normalized(std::move(outside)));
}

std::u32string code_points(std::string_view text) {
  std::u32string points;
  while (!text.empty()) {
    utf8proc_int32_t point = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &point);
    if (size <= 0) throw InputError("holds text that is not valid UTF-8");
    points += static_cast<char32_t>(point);
    text.remove_prefix(size);
  }
  return points;
}

std::string utf8_of(char32_t code_point) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(code_point), bytes.data())};
}

Automaton Automaton::of_length(int64_t least, std::optional<int64_t> most, Budget& budget) {
  const int64_t last = most.value_or(least);
  budget.spend(last);
  Automaton made;
  for (int32_t length = 0; length <= last; ++length) {
    State& state = made.states.emplace_back(State{.accepts = length >= least});
    if (length < last || !most) state.edges.push_back({{0, kLastCodePoint}, length < last ? length + 1 : length});
  }
  return made;
}

// It is the words' trie, with one more state for the texts that have left it.
Automaton Automaton::of_anything_but(const std::vector<std::string>& words, Budget& budget) {
  std::vector<std::map<char32_t, int32_t>> children(1);
  Automaton made{{{.accepts = true}}};
  for (const std::string& word : words) {
    budget.spend(word.size());
    int32_t node = 0;
    for (const char32_t letter : code_points(word)) {
      node = children[node].try_emplace(letter, static_cast<int32_t>(children.size())).first->second;
      children.resize(std::max<size_t>(children.size(), node + 1));
      made.states.resize(children.size(), {.accepts = true});
    }
    made.states[node].accepts = false;
  }
  const auto outside = static_cast<int32_t>(children.size());
  children.emplace_back();
  made.states.push_back({.accepts = true});
  for (size_t node = 0; node < children.size(); ++node)
    made.states[node].edges = edges_or_else(children[node], outside);
  return made;
}

// This is Knuth, Morris and Pratt's automaton: state n has just read the marker's first n characters.
Automaton Automaton::through(std::string_view marker, Budget& budget) {
  const std::u32string letters = code_points(marker);
  std::vector<std::map<char32_t, int32_t>> steps(letters.size() + 1);  // Any other character leads to state 0.
  Automaton made{std::vector<State>(steps.size())};
  for (int32_t state = 0, fallback = 0; state < std::ssize(letters); ++state) {
    budget.spend(steps[fallback].size() + 1);
    steps[state] = std::map(steps[fallback]);
    fallback = std::exchange(steps[state][letters[state]], state + 1);
    made.states[state].edges = edges_or_else(steps[state], 0);
  }
  made.states.back().accepts = true;
  return made;
}

Automaton Automaton::without(std::string_view marker, Budget& budget) {
  Automaton made = through(marker, budget);
  for (State& state : made.states) state.accepts = !state.accepts;
  return made;
}

Automaton Automaton::intersected(const Automaton& other, Budget& budget) const {
  Automaton made;
  StateNumbers<std::pair<int32_t, int32_t>> numbers;
  for (numbers({0, 0}); made.states.size() < numbers.size();) {
    const auto [own, others] = numbers.key(made.states.size());
    const State &left = states[own], &right = other.states[others];
    budget.spend(4 + left.edges.size() + right.edges.size());
    State& both = made.states.emplace_back(State{.accepts = left.accepts && right.accepts});
    for (auto a = left.edges.begin(), b = right.edges.begin(); a != left.edges.end() && b != right.edges.end();) {
      const CharRange common{std::max(a->range.first, b->range.first), std::min(a->range.last, b->range.last)};
      if (common.first <= common.last) both.edges.push_back({common, numbers({a->target, b->target})});
      ++(a->range.last < b->range.last ? a : b);
    }
  }
  return made;
}

bool Automaton::matches(std::string_view text) const {
  const State* state = states.data();
  for (const char32_t letter : code_points(text)) {
    const auto edge =
        std::ranges::lower_bound(state->edges, letter, {}, [](const Edge& each) { return each.range.last; });
    if (edge == state->edges.end() || edge->range.first > letter) return false;
    state = &states[edge->target];
  }
  return state->accepts;
}

}  // namespace graft::text
