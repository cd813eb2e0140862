#include "text/grammar/regex_automaton.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <set>

namespace graft::text {
namespace {

constexpr int kDeepestGroup = 100;

// The characters that a class matches in both dialects, and in either.
struct CharClass {
  CharSet in_both, in_either;

  static CharClass of(const CharSet& set) { return {set, set}; }
  CharClass negated() const { return {complement(in_either), complement(in_both)}; }
};

CharSet in_categories(std::initializer_list<utf8proc_category_t> categories, std::vector<CharRange> ranges) {
  for (char32_t point = 0x80; point <= kLastCodePoint; ++point) {
    if (std::ranges::count(categories, utf8proc_category(static_cast<int32_t>(point))) > 0)
      ranges.push_back({point, point});
  }
  return normalized(std::move(ranges));
}

const CharClass& digits() {
  static const CharClass kClass{{{'0', '9'}}, in_categories({UTF8PROC_CATEGORY_ND}, {{'0', '9'}})};
  return kClass;
}

const CharClass& word_characters() {
  static const CharSet kAscii = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  static const CharClass kClass{
      kAscii, in_categories({UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LT, UTF8PROC_CATEGORY_LM,
                             UTF8PROC_CATEGORY_LO, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NL, UTF8PROC_CATEGORY_NO},
                            kAscii)};
  return kClass;
}

CharClass spaces() {
  std::vector<CharRange> ranges = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                                   {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                                   {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
  const CharSet in_both = ranges;
  ranges.insert(ranges.end(), {{0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}});
  return {in_both, normalized(ranges)};
}

struct Expression {
  enum class Kind { kSequence, kChoice, kRepeat, kCharacter, kBegin, kEnd };

  Kind kind = Kind::kSequence;
  std::vector<Expression> parts;
  CharSet characters;
  int64_t least = 0;
  std::optional<int64_t> most;
};
using Kind = Expression::Kind;

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Budget& budget) : text_(code_points(pattern)), budget_(budget) {}

  Expression parse() {
    Expression whole = choice(0);
    if (at_ < text_.size()) refuse("an unmatched )");
    return whole;
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    throw InputError("has {} at character {}, which can't be enforced", what, at_);
  }
  bool take(std::u32string_view next) {
    const bool is_there = std::u32string_view(text_).substr(at_).starts_with(next);
    at_ += is_there ? next.size() : 0;
    return is_there;
  }
  char32_t next() {
    if (at_ == text_.size()) refuse("an unfinished group, class or escape");
    return text_[at_++];
  }

  Expression choice(int depth) {
    if (depth > kDeepestGroup) refuse("groups that are nested too deeply");
    Expression made{Kind::kChoice, {{}}};
    while (at_ < text_.size() && text_[at_] != ')') {
      if (take(U"|")) {
        made.parts.emplace_back();
      } else {
        made.parts.back().parts.push_back(repeated(atom(depth)));
      }
    }
    return made;
  }

  std::optional<int64_t> count() {
    constexpr int64_t kMostCounted = 1'000'000'000;
    std::optional<int64_t> value;
    for (; at_ < text_.size() && text_[at_] >= '0' && text_[at_] <= '9'; ++at_)
      value = std::min(value.value_or(0) * 10 + (text_[at_] - '0'), kMostCounted);
    return value;
  }

  Expression repeated(Expression once) {
    Expression made{Kind::kRepeat};
    if (const size_t start = at_; take(U"{")) {
      const std::optional<int64_t> least = count();
      made.least = least.value_or(0);
      made.most = take(U",") ? count() : least;
      if ((!least && !made.most) || !take(U"}")) {  // The brace is then an ordinary character.
        at_ = start;
        return once;
      }
      if (made.most && made.most < made.least) refuse("a count whose bounds are the wrong way round");
    } else if (take(U"+")) {
      made.least = 1;
    } else if (take(U"?")) {
      made.most = 1;
    } else if (!take(U"*")) {
      return once;
    }
    take(U"?");  // Laziness doesn't change which texts match.
    made.parts.push_back(std::move(once));
    return made;
  }

  Expression atom(int depth) {
    budget_.spend(8);
    if (take(U"^") || take(U"\\A")) return {Kind::kBegin};
    if (take(U"$") || take(U"\\Z") || take(U"\\z")) return {Kind::kEnd};
    if (take(U"(")) {
      if (take(U"?=") || take(U"?!") || take(U"?<=") || take(U"?<!")) refuse("a look-around");
      if (take(U"?<") || take(U"?P<")) {
        while (next() != '>') continue;
      } else if (!take(U"?:") && take(U"?")) {
        refuse("a flag or a special group");
      }
      Expression inner = choice(depth + 1);
      next();
      return inner;
    }
    if (take(U"*") || take(U"+") || take(U"?")) refuse("a repeat of nothing");
    if (take(U".")) return {Kind::kCharacter, {}, complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    return {Kind::kCharacter, {}, (take(U"[") ? bracketed() : character(/*in_brackets=*/false)).in_both};
  }

  CharClass bracketed() {
    const bool is_negated = take(U"^");
    if (take(U"]")) refuse("a ] at the start of a class");
    CharClass all;
    const auto is_single = [](const CharClass& one) {
      return one.in_either.size() == 1 && one.in_either[0].first == one.in_either[0].last;
    };
    while (!take(U"]")) {
      CharClass part = character(/*in_brackets=*/true);
      if (at_ + 1 < text_.size() && text_[at_ + 1] != ']' && is_single(part) && take(U"-")) {
        const CharClass last = character(/*in_brackets=*/true);
        if (!is_single(last) || last.in_both[0] < part.in_both[0]) refuse("a range that isn't one");
        part = CharClass::of({{part.in_both[0].first, last.in_both[0].first}});
      }
      std::ranges::copy(part.in_both, std::back_inserter(all.in_both));
      std::ranges::copy(part.in_either, std::back_inserter(all.in_either));
    }
    all = {normalized(all.in_both), normalized(all.in_either)};
    return is_negated ? all.negated() : all;
  }

  char32_t hexadecimal(int digits) {
    std::string text;
    while (std::ssize(text) < digits) text += static_cast<char>(std::min<char32_t>(next(), 0x7F));
    uint32_t value = 0;
    if (std::from_chars(text.data(), text.data() + digits, value, 16).ptr != text.data() + digits ||
        value > kLastCodePoint)
      refuse("a bad escape");
    return value;
  }

  CharClass character(bool in_brackets) {
    const auto single = [](char32_t letter) { return CharClass::of({{letter, letter}}); };
    if (!take(U"\\")) return single(next());
    const char32_t letter = next();
    if (const size_t kind = std::u32string_view(U"dwsDWS").find(letter); kind != std::string::npos) {
      const CharClass named = kind % 3 == 0 ? digits() : kind % 3 == 1 ? word_characters() : spaces();
      budget_.spend(named.in_either.size());
      return kind < 3 ? named : named.negated();
    }
    if (const size_t control = std::u32string_view(U"tnvfr").find(letter); control != std::string::npos)
      return single(static_cast<char32_t>('\t' + control));
    if (letter == 'x' || letter == 'u' || letter == 'U')
      return single(hexadecimal(letter == 'x' ? 2 : letter == 'u' ? 4 : 8));
    if (letter == '0') return single(0);
    if (letter == 'b' && in_brackets) return single('\b');
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) refuse("the escape \\" + utf8_of(letter));
    return single(letter);
  }

  std::u32string text_;
  size_t at_ = 0;
  Budget& budget_;
};

// Thompson's construction, followed by the subset construction.
class Nondeterministic {
 public:
  Nondeterministic(const Expression& expression, Budget& budget) : budget_(budget) {
    last_ = add(expression, add_state());
  }

  Automaton determinized() {
    Automaton made;
    StateNumbers<std::vector<int32_t>> numbers;
    // The start is told from later states of the same members by a -1, since only there does ^ match.
    std::vector<int32_t> start = closure({0}, /*at_begin=*/true, /*at_end=*/false);
    start.push_back(-1);
    for (numbers(start); made.states.size() < numbers.size();) {
      std::vector<int32_t> members = numbers.key(made.states.size());
      const bool at_begin = std::erase(members, -1) > 0;
      Automaton::State state{.accepts = std::ranges::binary_search(closure(members, at_begin, /*at_end=*/true), last_)};
      std::map<char32_t, std::vector<int32_t>>
          switches;  // The targets that start or stop being reached at a character.
      for (const int32_t member : members) {
        for (const auto& [expression, target] : edges_[member]) {
          if (expression == nullptr) continue;
          budget_.spend(expression->characters.size());
          for (const CharRange& range : expression->characters) {
            switches[range.first].push_back(target);
            switches[range.last + 1].push_back(target);
          }
        }
      }
      std::set<int32_t> targets;
      for (auto entry = switches.begin(); entry != switches.end(); ++entry) {
        for (const int32_t target : entry->second) {
          if (targets.erase(target) == 0) targets.insert(target);
        }
        if (targets.empty()) continue;
        state.edges.push_back({{entry->first, std::next(entry)->first - 1},
                               numbers(closure({targets.begin(), targets.end()}, false, false))});
      }
      made.states.push_back(std::move(state));
    }
    return made;
  }

 private:
  struct Edge {
    const Expression* on;  // A character or an anchor. If it is null, the edge reads nothing.
    int32_t target;
  };

  int32_t add_state() {
    budget_.spend(4);
    edges_.emplace_back();
    return static_cast<int32_t>(edges_.size() - 1);
  }
  int32_t follow(int32_t from, const Expression* on = nullptr) {
    const int32_t target = add_state();
    edges_[from].push_back({on, target});
    return target;
  }

  // Returns the state that is reached from `from` after the expression.
  int32_t add(const Expression& expression, int32_t from) {
    budget_.spend();
    if (expression.kind == Kind::kSequence) {
      for (const Expression& part : expression.parts) from = add(part, from);
      return from;
    }
    if (expression.kind != Kind::kChoice && expression.kind != Kind::kRepeat) return follow(from, &expression);
    const int32_t end = add_state();
    const auto join = [&](int32_t state, int32_t target) { edges_[state].push_back({nullptr, target}); };
    if (expression.kind == Kind::kChoice) {
      for (const Expression& part : expression.parts) join(add(part, from), end);
      return end;
    }
    for (int64_t count = 0; count < expression.most.value_or(expression.least); ++count) {
      if (count >= expression.least) join(from, end);
      from = add(expression.parts[0], from);
    }
    if (!expression.most) {
      from = follow(from);
      join(add(expression.parts[0], from), from);
    }
    join(from, end);
    return end;
  }

  std::vector<int32_t> closure(std::vector<int32_t> open, bool at_begin, bool at_end) {
    std::set<int32_t> reached(open.begin(), open.end());
    while (!open.empty()) {
      const int32_t state = open.back();
      open.pop_back();
      budget_.spend(1 + edges_[state].size());
      for (const auto& [on, target] : edges_[state]) {
        const bool is_free =
            on == nullptr || (on->kind == Kind::kBegin && at_begin) || (on->kind == Kind::kEnd && at_end);
        if (is_free && reached.insert(target).second) open.push_back(target);
      }
    }
    return {reached.begin(), reached.end()};
  }

  Budget& budget_;
  std::vector<std::vector<Edge>> edges_;
  int32_t last_ = 0;
};

}  // namespace

Automaton regex_automaton(std::string_view pattern, RegexMatch match, Budget& budget) {
  Expression whole = RegexParser(pattern, budget).parse();
  if (match == RegexMatch::kAnywhere) {
    const Expression anything{Kind::kRepeat, {{Kind::kCharacter, {}, complement({})}}};
    whole = {Kind::kSequence, {anything, whole, anything}};
  }
  return Nondeterministic(whole, budget).determinized();
}

}  // namespace graft::text
