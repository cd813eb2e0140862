#include "text/chat/jinja/strings.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

void add_piece(const Text& text, size_t begin, size_t end, Items& pieces) {
  check_item_count(pieces.size() + 1);
  pieces.emplace_back(text.slice(begin, end));
}

Items split_at_space(const Text& text, int64_t limit) {
  const std::string_view bytes = text.view();
  Items pieces;
  for (size_t begin = skip_space(bytes); begin < bytes.size(); --limit) {
    size_t end = limit == 0 ? bytes.size() : begin;
    for (size_t next = end; next < bytes.size() && !is_space(next_character(bytes, next));) end = next;
    add_piece(text, begin, end, pieces);
    begin = skip_space(bytes, end);
  }
  return pieces;
}

Items split_at_space_from_right(const Text& text, int64_t limit) {
  Items pieces;
  for (std::string_view rest = without_trailing_space(text.view()); !rest.empty(); --limit) {
    size_t begin = limit == 0 ? 0 : rest.size();
    for (size_t next = begin; next > 0 && !is_space(previous_character(rest, next));) begin = next;
    add_piece(text, begin, rest.size(), pieces);
    rest = without_trailing_space(rest.substr(0, begin));
  }
  std::ranges::reverse(pieces);
  return pieces;
}

std::string reversed(std::string_view bytes) { return {bytes.rbegin(), bytes.rend()}; }

// Splits `text` at `separator`, and returns the [begin, end) of each piece.
std::vector<std::pair<size_t, size_t>> piece_bounds(std::string_view text, std::string_view separator, int64_t limit) {
  std::vector<std::pair<size_t, size_t>> pieces;
  size_t begin = 0;
  for (size_t end = 0; limit != 0 && (end = find_bytes(text, separator, begin)) != kNowhere; --limit) {
    check_item_count(pieces.size() + 1);
    pieces.emplace_back(begin, end);
    begin = end + separator.size();
  }
  pieces.emplace_back(begin, text.size());
  return pieces;
}

Value field_value(const Text& field, size_t& automatic, const Items& values, const Entries& named, Budget& budget) {
  const std::string_view name = field.view();
  if (name.find_first_of("!:.[") != kNowhere) throw InputError("the format field {{{:.40}}} is not supported", name);
  size_t index = name.empty() ? automatic++ : values.size();
  const Value* found = nullptr;
  if (std::from_chars(name.begin(), name.end(), index).ptr != name.end()) {
    found = find_entry(named, Value(field), budget);
  } else if (index < values.size()) {
    found = &values[index];
  }
  if (found == nullptr) throw InputError("the format field {{{:.40}}} has no value", name);
  return *found;
}

}  // namespace

size_t find_bytes(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size()) return kNowhere;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : kNowhere;
}

size_t find_last_bytes(std::string_view text, std::string_view part) {
  const size_t from_end = find_bytes(reversed(text), reversed(part));
  return from_end == kNowhere ? kNowhere : text.size() - from_end - part.size();
}

Text strip(const Text& text, const Value& characters, Side side, Budget& budget) {
  const std::string_view bytes = text.view();
  const bool spaces = characters.is(Kind::kNone);
  const std::string_view set = spaces ? "" : characters.as_text().view();
  const auto is_stripped = [&](char32_t character) {
    if (spaces) return is_space(character);
    budget.spend_on_bytes(set.size());
    std::string encoded;
    append_character(character, encoded);
    return set.find(encoded) != kNowhere;
  };
  size_t begin = 0;
  size_t end = bytes.size();
  for (size_t next = begin; side != Side::kRight && next < end && is_stripped(next_character(bytes, next));)
    begin = next;
  for (size_t next = end; side != Side::kLeft && next > begin && is_stripped(previous_character(bytes, next));)
    end = next;
  return text.slice(begin, end);
}

Items split(const Text& text, const Value& separator, int64_t limit, Side from) {
  limit = std::max<int64_t>(limit, -1);
  if (separator.is(Kind::kNone)) {
    return from == Side::kLeft ? split_at_space(text, limit) : split_at_space_from_right(text, limit);
  }
  if (separator.as_text().size() == 0) throw InputError("can't split at an empty separator");
  Items pieces;
  if (from == Side::kLeft) {
    for (const auto& [begin, end] : piece_bounds(text.view(), separator.view(), limit))
      add_piece(text, begin, end, pieces);
    return pieces;
  }
  for (const auto& [begin, end] : piece_bounds(reversed(text.view()), reversed(separator.view()), limit)) {
    add_piece(text, text.size() - end, text.size() - begin, pieces);
  }
  std::ranges::reverse(pieces);
  return pieces;
}

Items split_lines(const Text& text, bool keep_ends) {
  const std::string_view bytes = text.view();
  Items lines;
  size_t begin = 0;
  for (size_t position = 0; position < bytes.size();) {
    const size_t end = position;
    if (!is_line_break(next_character(bytes, position))) continue;
    if (bytes.substr(end).starts_with("\r\n")) ++position;
    add_piece(text, begin, keep_ends ? position : end, lines);
    begin = position;
  }
  if (begin < bytes.size()) add_piece(text, begin, bytes.size(), lines);
  return lines;
}

Text replace(const Text& text, std::string_view old_part, const Text& new_part, int64_t limit, Budget& budget) {
  Text out;
  size_t done = 0;
  size_t from = 0;
  for (int64_t count = 0; count != limit; ++count) {
    const size_t found = find_bytes(text.view(), old_part, from);
    if (found == kNowhere) break;
    budget.spend(1);
    out.append(text.slice(done, found));
    out.append(new_part);
    from = done = found + old_part.size();
    if (!old_part.empty()) continue;
    if (from == text.size()) break;
    next_character(text.view(), from);  // An empty string matches between every two characters.
  }
  out.append(text.slice(done, text.size()));
  // If all of the text came from one input and the replacement from the template, the result keeps that origin whole.
  return text.has_one_origin() && new_part.runs().empty() ? text.rewritten(std::move(out).release()) : out;
}

Text join(const Items& items, const Text& separator, Budget& budget) {
  Text out;
  for (const Value& item : items) {
    if (&item != items.data()) out.append(separator);
    out.append(to_str(item, budget).as_text());
  }
  return out;
}

Text format_percent(const Text& pattern, const Items& values, Budget& budget) {
  Text out;
  size_t done = 0;
  size_t used = 0;
  for (size_t sign = 0; (sign = pattern.view().find('%', done)) != kNowhere; done = sign + 2) {
    out.append(pattern.slice(done, sign));
    const std::string_view conversion = pattern.view().substr(sign, 2);
    if (conversion == "%%") {
      out.append(pattern.slice(sign, sign + 1));
    } else if (used == values.size()) {
      throw InputError("the format has more fields than values");
    } else if (conversion == "%s") {
      append_str(values[used++], out);
    } else if (conversion == "%r") {
      append_repr(values[used++], out);
    } else if (conversion == "%d") {
      append_repr(Value::integer(values[used++].as_integer()), out);
    } else {
      throw InputError("only %s, %r, %d and %% are supported in a format");
    }
  }
  if (used < values.size()) throw InputError("the format has fewer fields than values");
  out.append(pattern.slice(done, pattern.size()));
  budget.spend(pattern.size() + out.size());
  return out;
}

Text format_braces(const Text& pattern, const Items& values, const Entries& named, Budget& budget) {
  const std::string_view bytes = pattern.view();
  Text out;
  size_t done = 0;
  size_t automatic = 0;
  for (size_t brace = 0; (brace = bytes.find_first_of("{}", done)) != kNowhere;) {
    budget.spend(1);
    const bool doubled = brace + 1 < bytes.size() && bytes[brace + 1] == bytes[brace];
    out.append(pattern.slice(done, doubled ? brace + 1 : brace));
    const size_t close = doubled ? brace + 1 : bytes.find('}', brace);
    if (close == brace || close == kNowhere) throw InputError("the format has a brace without its pair");
    if (!doubled) {
      const Value value = field_value(pattern.slice(brace + 1, close), automatic, values, named, budget);
      out.append(to_str(value, budget).as_text());
    }
    done = close + 1;
  }
  out.append(pattern.slice(done, bytes.size()));
  return out;
}

}  // namespace graft::jinja
