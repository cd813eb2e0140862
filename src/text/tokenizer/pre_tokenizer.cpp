#include "text/tokenizer/pre_tokenizer.h"

#include <fmt/format.h>

#include <utility>

#include "text/tokenizer/limits.h"
#include "text/tokenizer/node.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What a Split step does with each delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior read_behavior(const Node& node) {
  const std::string_view name = node.string();
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  node.fail(fmt::format("{} is not a behavior of Split", name));
}

// Whether two neighbouring parts stay in one word.
bool joins(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  switch (behavior) {
    case Behavior::kMergedWithPrevious:
      return !left_is_delimiter && right_is_delimiter;
    case Behavior::kMergedWithNext:
      return left_is_delimiter && !right_is_delimiter;
    case Behavior::kContiguous:
      return left_is_delimiter == right_is_delimiter;
    default:
      return false;
  }
}

struct Digits {
  static void find_all(std::string_view text, std::vector<Span>& matches) {
    matches.clear();
    for (size_t at = 0; at < text.size(); at += char_size(text[at])) {
      if (is_ascii(text[at]) ? text[at] >= '0' && text[at] <= '9' : is_numeric(char_at(text, at))) {
        matches.push_back({at, at + char_size(text[at])});
      }
    }
  }
};

template <class Finder>
struct Split {
  Finder finder;
  Behavior behavior;
  bool invert = false;  // If set, the delimiters are the text between the matches.

  void operator()(std::vector<Piece>& pieces, Rewrites& /*rewrites*/) const {
    std::vector<Piece> words;
    std::vector<Span> matches;
    for (const Piece& piece : pieces) {
      if (piece.size() == 1 && behavior != Behavior::kRemoved) {
        words.push_back(piece);
        continue;
      }
      finder.find_all(piece.text(), matches);
      split_at(piece, matches, words);
    }
    pieces = std::move(words);
  }

  void split_at(const Piece& piece, const std::vector<Span>& matches, std::vector<Piece>& words) const {
    Span word;
    bool ends_in_delimiter = false;
    const auto finish_word = [&] {
      const bool removed = behavior == Behavior::kRemoved && ends_in_delimiter;
      if (word.begin < word.end && !removed) words.push_back(piece.slice(word.begin, word.end));
      word.begin = word.end;
    };
    const auto advance_to = [&](size_t end, bool is_delimiter) {
      if (!joins(behavior, ends_in_delimiter, is_delimiter)) finish_word();
      word.end = end;
      ends_in_delimiter = is_delimiter;
    };
    for (const Span& match : matches) {
      if (word.end < match.begin) advance_to(match.begin, invert);
      advance_to(match.end, !invert);
    }
    if (word.end < piece.size()) advance_to(piece.size(), invert);
    finish_word();
  }
};

// Makes words start with `prefix`.
struct Prefix {
  std::string prefix;
  PrependScheme scheme;

  void operator()(std::vector<Piece>& pieces, Rewrites& rewrites) const {
    for (Piece& piece : pieces) {
      const bool wanted = scheme == PrependScheme::kAlways || piece.origin(0, 1).begin == 0;
      if (wanted && !piece.text().starts_with(prefix)) piece = prepend(piece, prefix, rewrites);
    }
  }
};

}  // namespace

PrependScheme read_prepend_scheme(const Node& metaspace) {
  const Node scheme = metaspace["prepend_scheme"];
  const std::string_view name = scheme.string(metaspace["add_prefix_space"].flag(true) ? "always" : "never");
  if (name == "always") return PrependScheme::kAlways;
  if (name == "first") return PrependScheme::kFirst;
  if (name == "never") return PrependScheme::kNever;
  scheme.fail(fmt::format("must be always, first or never, not {}", name));
}

std::string read_character(const Node& node) {
  const std::string_view text = node.string();
  if (text.empty() || char_size(text[0]) != text.size()) node.fail("must be one character");
  return std::string(text);
}

void PreTokenizer::read(const Node& node) {
  if (node.is_null()) return;
  const std::string_view type = node["type"].string();
  if (is_byte_level_) node.fail(fmt::format("{} after ByteLevel is not supported; ByteLevel must come last", type));
  if (steps_.size() >= kMaxSteps) node.fail(fmt::format("is past the limit of {} steps", kMaxSteps));
  if (type == "Sequence") {
    for (const Node& step : node["pretokenizers"].items()) read(step);
  } else if (type == "Split") {
    steps_.emplace_back(
        Split<Pattern>{Pattern::read(node["pattern"]), read_behavior(node["behavior"]), node["invert"].flag(false)});
  } else if (type == "Digits") {
    const bool individual = node["individual_digits"].flag(false);
    steps_.emplace_back(Split<Digits>{{}, individual ? Behavior::kIsolated : Behavior::kContiguous});
  } else if (type == "ByteLevel") {
    read_byte_level(node);
  } else if (type == "Metaspace") {
    read_metaspace(node);
  } else {
    node.refuse_type("ByteLevel, Split, Digits and Metaspace");
  }
}

void PreTokenizer::read_byte_level(const Node& node) {
  is_byte_level_ = true;
  if (node["add_prefix_space"].flag(true)) steps_.emplace_back(Prefix{" ", PrependScheme::kAlways});
  if (node["use_regex"].flag(true))
    steps_.emplace_back(Split<Pattern>{Pattern::regex(kGpt2Words), Behavior::kIsolated});
}

void PreTokenizer::read_metaspace(const Node& node) {
  const std::string mark = read_character(node["replacement"]);
  steps_.emplace_back([space = Pattern::literal(" "), mark](std::vector<Piece>& pieces, Rewrites& rewrites) {
    for (Piece& piece : pieces) piece = replace(piece, space, mark, rewrites);
  });
  const PrependScheme scheme = read_prepend_scheme(node);
  if (scheme != PrependScheme::kNever) steps_.emplace_back(Prefix{mark, scheme});
  if (node["split"].flag(true)) steps_.emplace_back(Split<Pattern>{Pattern::literal(mark), Behavior::kMergedWithNext});
}

std::vector<Piece> PreTokenizer::split(const Piece& piece, Rewrites& rewrites) const {
  std::vector<Piece> words{piece};
  for (const auto& step : steps_) {
    step(words, rewrites);
    size_t size = 0;
    for (const Piece& word : words) size += word.size();
    check_growth(piece.size(), size);
  }
  return words;
}

}  // namespace graft::text
