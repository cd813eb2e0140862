#include "text/grammar/grammar.h"

#include <algorithm>
#include <array>

namespace graft::text {
namespace {

using EdgeKind = Grammar::Edge::Kind;

constexpr CharRange kSurrogates{0xD800, 0xDFFF};

// Splits [first, last] into ranges in which each digit, of `bits` bits, runs independently of the others. `visit` gets
// each one's ends.
template <class Visit>
void split_by_digits(uint32_t first, uint32_t last, int digits, int bits, const Visit& visit) {
  for (int place = 1; place < digits; ++place) {
    const uint32_t lower = (1U << (bits * place)) - 1;
    if ((first & ~lower) == (last & ~lower) || ((first & lower) == 0 && (last & lower) == lower)) continue;
    const uint32_t cut = (first & lower) != 0 ? (first | lower) + 1 : last & ~lower;
    split_by_digits(first, cut - 1, digits, bits, visit);
    return split_by_digits(cut, last, digits, bits, visit);
  }
  visit(first, last);
}

}  // namespace

Grammar::State GrammarBuilder::add_state() {
  budget_.spend(4);
  grammar_.edges.emplace_back();
  grammar_.accepts.push_back(false);
  return static_cast<State>(grammar_.edges.size() - 1);
}

void GrammarBuilder::add_edge(State from, Grammar::Edge edge) {
  budget_.spend(2);
  grammar_.edges[from].push_back(edge);
}

Grammar::State GrammarBuilder::follow(State from) {
  const State to = add_state();
  join(from, to);
  return to;
}

Grammar::State GrammarBuilder::byte_range(State from, int low, int high) {
  const State to = add_state();
  add_edge(from, {EdgeKind::kBytes, to, low, high});
  return to;
}

Grammar::State GrammarBuilder::literal(State from, std::string_view bytes) {
  for (const unsigned char byte : bytes) from = byte_range(from, byte, byte);
  return from;
}

Grammar::State GrammarBuilder::call(State from, State rule) {
  const State to = add_state();
  add_edge(from, {EdgeKind::kCall, to, rule});
  return to;
}

Grammar::State GrammarBuilder::repeat(State from, State rule, int64_t least, std::optional<int64_t> most) {
  const State loop = follow(from), counted = add_state(), end = add_state();
  if (most && most < least) return end;
  add_edge(loop, {EdgeKind::kCount, counted, static_cast<int32_t>(least),
                  static_cast<int32_t>(most.value_or(Grammar::kUnbounded))});
  add_edge(counted, {EdgeKind::kCall, loop, rule});
  add_edge(loop, {EdgeKind::kAtLeast, end, static_cast<int32_t>(least), least > 0 ? rule : -1});
  return end;
}

void GrammarBuilder::add_utf8(State from, State to, CharRange range) {
  constexpr std::array<CharRange, 5> kByLength = {
      {{0, 0x7F}, {0x80, 0x7FF}, {0x800, 0xD7FF}, {0xE000, 0xFFFF}, {0x10000, kLastCodePoint}}};
  for (const CharRange& same_length : kByLength) {
    const CharRange part{std::max(range.first, same_length.first), std::min(range.last, same_length.last)};
    if (part.first > part.last) continue;
    split_by_digits(part.first, part.last, static_cast<int>(utf8_of(part.first).size()), 6,
                    [&](char32_t first, char32_t last) {
                      const std::string low = utf8_of(first), high = utf8_of(last);
                      State state = from;
                      for (size_t at = 0; at < low.size(); ++at)
                        state = byte_range(state, static_cast<uint8_t>(low[at]), static_cast<uint8_t>(high[at]));
                      join(state, to);
                    });
  }
}

void GrammarBuilder::add_hexadecimal(State from, State to, uint32_t first, uint32_t last, int digits) {
  split_by_digits(first, last, digits, 4, [&](uint32_t low, uint32_t high) {
    State state = from;
    for (int shift = 4 * (digits - 1); shift >= 0; shift -= 4) {
      const auto least = static_cast<int>(low >> shift & 15), most = static_cast<int>(high >> shift & 15);
      const State next = add_state();
      if (least <= 9) add_edge(state, {EdgeKind::kBytes, next, '0' + least, '0' + std::min(most, 9)});
      for (const int letter : {int{'a'}, int{'A'}}) {
        if (most > 9) add_edge(state, {EdgeKind::kBytes, next, letter + std::max(least - 10, 0), letter + most - 10});
      }
      state = next;
    }
    join(state, to);
  });
}

// Printable ASCII gets no \u escape, since no writer of JSON uses one.
void GrammarBuilder::add_escapes(State from, State to, const CharSet& set, char quote) {
  const std::string escaped = quote + std::string("\\/\b\f\n\r\t"), letters = quote + std::string("\\/bfnrt");
  const State backslash = literal(from, "\\"), unit = literal(backslash, "u");
  for (size_t i = 0; i < escaped.size(); ++i) {
    const auto letter = static_cast<char32_t>(escaped[i]);
    if (!intersection(set, {{letter, letter}}).empty()) join(literal(backslash, letters.substr(i, 1)), to);
  }
  for (const CharRange& range :
       intersection(set, {{0, 0x1F}, {0x7F, kSurrogates.first - 1}, {kSurrogates.last + 1, 0xFFFF}}))
    add_hexadecimal(unit, to, range.first, range.last, 4);
  for (const CharRange& range : intersection(set, {{0x10000, kLastCodePoint}})) {
    split_by_digits(range.first - 0x10000, range.last - 0x10000, 2, 10, [&](uint32_t first, uint32_t last) {
      const State half = add_state();
      add_hexadecimal(unit, half, 0xD800 + (first >> 10), 0xD800 + (last >> 10), 4);
      add_hexadecimal(literal(half, "\\u"), to, 0xDC00 + (first & 0x3FF), 0xDC00 + (last & 0x3FF), 4);
    });
  }
}

Grammar::State GrammarBuilder::character(const CharSet& set, Escaping escaping) {
  budget_.spend(set.size());
  if (const auto known = characters_.find({set, escaping}); known != characters_.end()) return known->second;
  const State rule = add_state(), end = add_state();
  accept(end);
  const bool escapes = escaping != Escaping::kNone;
  const char quote = escaping == Escaping::kSingleQuoted ? '\'' : '"';
  const CharSet unescaped =
      complement({{0, 0x1F}, {static_cast<char32_t>(quote), static_cast<char32_t>(quote)}, {'\\', '\\'}});
  for (const CharRange& range : escapes ? intersection(set, unescaped) : set) add_utf8(rule, end, range);
  if (escapes) add_escapes(rule, end, set, quote);
  return characters_[{set, escaping}] = rule;
}

Grammar::State GrammarBuilder::text(State from, const Automaton& automaton, Escaping escaping) {
  const State end = add_state(), first = end + 1;
  for (size_t i = 0; i < automaton.states.size(); ++i) add_state();
  join(from, first);
  for (State state = first; const Automaton::State& own : automaton.states) {
    std::map<int32_t, std::vector<CharRange>> by_target;
    for (const Automaton::Edge& edge : own.edges) by_target[edge.target].push_back(edge.range);
    for (auto& [target, ranges] : by_target)
      add_edge(state, {EdgeKind::kCall, first + target, character(normalized(std::move(ranges)), escaping)});
    if (own.accepts) join(state, end);
    ++state;
  }
  return end;
}

namespace {

// The rule that must be productive for the edge to lead anywhere, or -1.
Grammar::State rule_needed_by(const Grammar::Edge& edge) {
  return edge.kind == EdgeKind::kCall ? edge.low : edge.kind == EdgeKind::kAtLeast ? edge.high : -1;
}

bool leads_somewhere(const Grammar::Edge& edge, const std::vector<bool>& productive) {
  return productive[edge.target] && (rule_needed_by(edge) < 0 || productive[rule_needed_by(edge)]);
}

}  // namespace

std::vector<bool> GrammarBuilder::productive_states() const {
  const auto count = static_cast<State>(grammar_.edges.size());
  std::vector<std::vector<std::pair<State, const Grammar::Edge*>>> waiting(count);  // The edges that need each state.
  std::vector<State> found;
  for (State state = 0; state < count; ++state) {
    if (grammar_.accepts[state]) found.push_back(state);
    for (const Grammar::Edge& edge : grammar_.edges[state]) {
      waiting[edge.target].emplace_back(state, &edge);
      if (rule_needed_by(edge) >= 0) waiting[rule_needed_by(edge)].emplace_back(state, &edge);
    }
  }
  std::vector<bool> productive = grammar_.accepts;
  while (!found.empty()) {
    const State state = found.back();
    found.pop_back();
    for (const auto& [source, edge] : waiting[state]) {
      if (productive[source] || !leads_somewhere(*edge, productive)) continue;
      productive[source] = true;
      found.push_back(source);
    }
  }
  return productive;
}

Grammar GrammarBuilder::finish(State start, std::optional<State> voluntary_start) && {
  const std::vector<bool> productive = productive_states();
  if (!productive[start]) throw InputError("allows no reply at all");
  for (std::vector<Grammar::Edge>& edges : grammar_.edges)
    std::erase_if(edges, [&](const Grammar::Edge& edge) { return !leads_somewhere(edge, productive); });
  grammar_.start = start;
  grammar_.voluntary_start = voluntary_start;
  return std::move(grammar_);
}

}  // namespace graft::text
