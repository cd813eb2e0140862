// Patterns come with downloaded adapters, so matching never backtracks, and their size is bounded.
#include <charconv>
#include <regex>

#include "formats/lora_config.h"

namespace graft::formats {
namespace {

// This limits a pattern's length with its {m,n} repeats expanded, because std::regex recurses on each part.
constexpr size_t kLongestPattern = 4096;

// Returns the larger count of the {m,n} that `rest` starts with, capped at one more than the limit.
size_t most_repeats(std::string_view rest) {
  size_t most = 1;
  for (const char* at = rest.data(); at != rest.data() + rest.size() && (*at == '{' || *at == ',');) {
    size_t count = 0;
    const auto [end, error] = std::from_chars(at + 1, rest.data() + rest.size(), count);
    most = std::max(most, error == std::errc::result_out_of_range ? SIZE_MAX : count);
    at = end;
  }
  return std::min(most, kLongestPattern + 1);
}

// Returns the reason why a pattern is too costly to match, or "" if it isn't.
std::string excess_of(std::string_view pattern) {
  struct Group {
    size_t size_before;
    bool looks_ahead;
  };
  std::vector<Group> open;
  size_t size = 0;
  size_t last = 0;  // The size of what a repeat here would apply to.
  bool in_class = false;
  for (size_t at = 0; at < pattern.size() && size <= kLongestPattern; ++at) {
    const std::string_view rest = pattern.substr(at);
    ++size;
    if (rest[0] == '\\') {
      at += rest.starts_with("\\c") ? 2 : 1;
      last = 1;
    } else if (in_class || rest[0] == '[') {
      in_class = rest[0] != ']';
      last = 1;
    } else if (rest[0] == '(') {
      const bool looks_ahead = rest.starts_with("(?=") || rest.starts_with("(?!");
      // Each level multiplies the time by the path's length.
      if (looks_ahead && std::ranges::any_of(open, &Group::looks_ahead)) return "has a look-ahead inside another";
      open.push_back({size - 1, looks_ahead});
    } else if (rest[0] == ')' && !open.empty()) {
      last = size - open.back().size_before;
      open.pop_back();
    } else if (rest[0] == '{') {
      const size_t repeats = most_repeats(rest);
      size += last * (repeats - 1);
      last = last * repeats + 1;
      at += std::min(rest.find('}'), rest.size());
    } else {
      last = rest[0] == '*' || rest[0] == '+' || rest[0] == '?' ? last + 1 : 1;
    }
  }
  return size > kLongestPattern ? fmt::format("is, with its repeats, past the limit of {} characters", kLongestPattern)
                                : "";
}

}  // namespace

PathPattern::PathPattern(const std::string& expression, const std::string& place) {
  if (const std::string excess = excess_of(expression); !excess.empty())
    throw InputError("{}: the regular expression '{:.200}' {}; name the modules more simply", place, expression,
                     excess);
  // ECMAScript accepts these too, but gives them a different meaning from Python's.
  for (const char* foreign : {"\\A", "\\Z", "[[:", "*+", "++", "?+"}) {
    if (expression.find(foreign) != std::string::npos)
      throw InputError("{}: {} in the regular expression '{}' isn't supported", place, foreign, expression);
  }
  try {
    // libstdc++ has this flag for its breadth-first matcher.
    const std::regex regex(expression,
                           std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial);
    matches_ = [regex](const std::string& path) { return std::regex_match(path, regex); };
  } catch (const std::regex_error&) {
    throw InputError(
        "{}: '{}' is not a regular expression, or uses look-behind, back-references, named groups or inline flags",
        place, expression);
  }
}

}  // namespace graft::formats
