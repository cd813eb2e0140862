// A context-free grammar over bytes, as a recursive transition network: each rule is a small automaton, whose edges may
// call other rules.
#pragma once

#include "text/grammar/automaton.h"

namespace graft::text {

struct Grammar {
  using State = int32_t;

  struct Edge {
    // The last two count the repetitions of a loop, so that a long string or list needs no state for each length. Each
    // call of a rule has its own count, which starts at 0.
    enum class Kind : uint8_t {
      kBytes,    // Reads one byte in [low, high].
      kEmpty,    // Reads nothing.
      kCall,     // Reads what the rule that starts at state `low` accepts.
      kCount,    // Adds 1 to the count if it is below `high`. With no `high`, it stops counting at `low`.
      kAtLeast,  // Passes only if the count has reached `low`. If that is above 0, `high` is the repeated rule.
    };

    Kind kind;
    State target;
    int32_t low = 0, high = 0;
  };
  static constexpr int32_t kUnbounded = -1;

  std::vector<std::vector<Edge>> edges;  // By state.
  std::vector<bool> accepts;             // Whether the state's rule may end there.
  State start = 0;
  // Another start, which a reply may take only if the model would take it unasked.
  std::optional<State> voluntary_start;
};

// A rule is named by its first state. Each method that takes `from` adds a path from there, and returns where it ends.
class GrammarBuilder {
 public:
  using State = Grammar::State;
  enum class Escaping { kNone, kJsonString, kSingleQuoted };

  explicit GrammarBuilder(Budget& budget) : budget_(budget) {}

  Budget& budget() const { return budget_; }
  State add_state();
  void accept(State state) { grammar_.accepts[state] = true; }
  void join(State from, State to) { add_edge(from, {Grammar::Edge::Kind::kEmpty, to}); }
  State follow(State from);  // It reads nothing.
  State literal(State from, std::string_view bytes);
  State call(State from, State rule);
  State text(State from, const Automaton& automaton, Escaping escaping);
  // Reads the rule from `least` to `most` times. The rule that `from` is in can have no other loop of this kind.
  State repeat(State from, State rule, int64_t least, std::optional<int64_t> most);
  // Returns a rule that reads one of these characters.
  State character(const CharSet& set, Escaping escaping);

  // For each state, whether some text leads from it to the end of its rule.
  std::vector<bool> productive_states() const;
  // Removes every edge that leads to a dead end. Throws an InputError if no text is left.
  Grammar finish(State start, std::optional<State> voluntary_start = {}) &&;

 private:
  void add_edge(State from, Grammar::Edge edge);
  State byte_range(State from, int low, int high);
  void add_utf8(State from, State to, CharRange range);
  void add_hexadecimal(State from, State to, uint32_t first, uint32_t last, int digits);
  void add_escapes(State from, State to, const CharSet& set, char quote);

  Budget& budget_;
  Grammar grammar_;
  std::map<std::pair<CharSet, Escaping>, State> characters_;
};

}  // namespace graft::text
