// The filters that work on strings and numbers. list_filters.cpp has the others.
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

Value string_like(const Value& model, Text text) {
  return model.is_markup() ? Value::markup(std::move(text)) : Value(std::move(text));
}

// `width` is either the indentation itself or a number of spaces.
Text indentation(const Value& width, Budget& budget) {
  width.charge(budget);
  if (width.is(Kind::kString)) return width.as_text();
  return calculate(Operator::kMultiply, Value::string(" "), width, budget).as_text();
}

// Parses a whole string as a number, as Python's int() and float() do.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  text = without_trailing_space(text.substr(skip_space(text)));
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const auto is_digit = [&](size_t i) { return i < text.size() && text[i] >= '0' && text[i] <= '9'; };
  std::string digits;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) digits += text[i];
  }
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) return std::nullopt;
  if (error != std::errc()) throw InputError("the number {:.40} is out of range", digits);
  return number;
}

std::optional<double> to_real(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.as_real();
  return value.is(Kind::kString) ? parse_number<double>(value.view()) : std::nullopt;
}

Value float_filter(const Value& self, Arguments& arguments) {
  const Value fallback = arguments.take("default", Value::real(0));
  const std::optional<double> number = to_real(self);
  return number ? Value::real(*number) : fallback;
}

Value int_filter(const Value& self, Arguments& arguments) {
  Value fallback = arguments.take("default", Value::integer(0));
  if (self.is_integral()) return Value::integer(self.as_integer());
  if (self.is(Kind::kString)) {
    if (const std::optional<int64_t> number = parse_number<int64_t>(self.view())) return Value::integer(*number);
  }
  const std::optional<double> number = to_real(self);
  if (!number || std::isnan(*number)) return fallback;
  if (std::abs(*number) >= 0x1p63) throw InputError("integers beyond 64 bits are not supported");
  return Value::integer(static_cast<int64_t>(*number));
}

Value abs_filter(const Value& self, Arguments& /*arguments*/) {
  if (!self.is_integral()) return Value::real(std::abs(self.as_real()));
  return self.as_integer() < 0 ? negate(self) : Value::integer(self.as_integer());
}

Value round_filter(const Value& self, Arguments& arguments) {
  const int64_t places = arguments.take("precision", Value::integer(0)).as_integer();
  if (places < 0 || places > 100) throw InputError("rounding to {} places is not supported", places);
  if (self.is_integral()) return Value::integer(self.as_integer());
  const double number = self.as_real();
  return Value::real(parse_number<double>(fmt::format("{:.{}f}", number, places)).value_or(number));
}

Value default_filter(const Value& self, Arguments& arguments) {
  const std::optional<Value> fallback = arguments.take_optional("default_value");
  const bool missing = arguments.take_flag("boolean") ? !self.truth() : self.is(Kind::kUndefined);
  if (!missing) return self;
  return fallback ? *fallback : Value::string("");
}

template <Case kCase>
Value case_filter(const Value& self, Arguments& arguments) {
  const Value string = to_str(self, arguments.budget());
  arguments.budget().spend(string.view().size());
  return string_like(self, string.as_text().rewritten(change_case(string.view(), kCase)));
}

Value string_filter(const Value& self, Arguments& arguments) { return to_str(self, arguments.budget()); }

Value safe(const Value& self, Arguments& arguments) {
  return Value::markup(to_str(self, arguments.budget()).as_text());
}

Value escape(const Value& self, Arguments& arguments) { return escape_html(self, arguments.budget()); }

Value trim(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  return string_like(
      self, strip(to_str(self, budget).as_text(), arguments.take("chars", Value::none()), Side::kBoth, budget));
}

Value replace_filter(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  const Value old_part = to_str(arguments.take("old"), budget);
  const Value new_part = to_str(arguments.take("new"), budget);
  const Value count = arguments.take("count", Value::none());
  const int64_t limit = count.is(Kind::kNone) ? -1 : count.as_integer();
  return Value(replace(to_str(self, budget).as_text(), old_part.view(), new_part.as_text(), limit, budget));
}

Value format_filter(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  return Value(format_percent(to_str(self, budget).as_text(), arguments.take_positional(), budget));
}

Value indent(const Value& self, Arguments& arguments) {
  const Text margin = indentation(arguments.take("width", Value::integer(4)), arguments.budget());
  const bool first = arguments.take_flag("first");
  const bool blank = arguments.take_flag("blank");
  Text text = self.as_text();
  text.append("\n");
  const Items lines = split_lines(text, false);
  arguments.budget().spend_on_items(lines.size());
  Text out;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) out.append("\n");
    if (i == 0 ? first : blank || lines[i].truth()) out.append(margin);
    out.append(lines[i].as_text());
  }
  return string_like(self, std::move(out));
}

// This is transformers' tojson, which unlike Jinja's neither sorts keys nor escapes HTML.
Value tojson(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  JsonStyle style;
  style.ascii = arguments.take_flag("ensure_ascii");
  if (const Value width = arguments.take("indent", Value::none()); !width.is(Kind::kNone)) {
    style.indent = indentation(width, budget);
  }
  if (const Value separators = arguments.take("separators", Value::none()); separators.is(Kind::kNone)) {
    style.item_separator = Text(style.indent ? "," : ", ");
    style.key_separator = Text(": ");
  } else {
    const Value pair = iterate(separators, budget);
    if (pair.items().size() != 2) throw InputError("tojson takes two separators");
    style.item_separator = pair.items()[0].as_text();
    style.key_separator = pair.items()[1].as_text();
    budget.spend_on_bytes(style.item_separator.footprint() + style.key_separator.footprint());
  }
  style.sort_keys = arguments.take_flag("sort_keys");
  return Value(to_json(self, style, budget));
}

constexpr Builtin kFilters[] = {
    {"abs", abs_filter},
    {"capitalize", case_filter<Case::kCapitalized>},
    {"d", default_filter, false},
    {"default", default_filter, false},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"format", format_filter},
    {"indent", indent},
    {"int", int_filter},
    {"lower", case_filter<Case::kLower>},
    {"replace", replace_filter},
    {"round", round_filter},
    {"safe", safe},
    {"string", string_filter, false},
    {"title", case_filter<Case::kFilterTitle>},
    {"tojson", tojson},
    {"trim", trim},
    {"upper", case_filter<Case::kUpper>},
};

}  // namespace

const Builtin* find_filter(std::string_view name) {
  const Builtin* filter = find_builtin(kFilters, name);
  return filter != nullptr ? filter : find_list_filter(name);
}

}  // namespace graft::jinja
