// Python's string algorithms. Their results keep the origins of the text that went in.
#pragma once

#include <string_view>

#include "text/chat/jinja/value.h"

namespace graft::jinja {

inline constexpr size_t kNowhere = std::string_view::npos;

enum class Side { kLeft, kRight, kBoth };

// Like string_view::find, but in linear time for any input.
size_t find_bytes(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last_bytes(std::string_view text, std::string_view part);

// `characters` is a string, or none for white space.
Text strip(const Text& text, const Value& characters, Side side, Budget& budget);
// `separator` is a string, or none for runs of white space. A negative limit is no limit.
Items split(const Text& text, const Value& separator, int64_t limit, Side from);
Items split_lines(const Text& text, bool keep_ends);
Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t limit, Budget& budget);
Text join(const Items& items, const Text& separator, Budget& budget);

// `pattern % values`, with %s, %r, %d and %%.
Text format_percent(const Text& pattern, const Items& values, Budget& budget);
// pattern.format(...), with {}, {0} and {name}.
Text format_braces(const Text& pattern, const Items& values, const Entries& named, Budget& budget);

}  // namespace graft::jinja
