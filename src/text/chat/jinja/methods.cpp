// Python's methods of strings, dicts and lists, and `loop.cycle`.
#include <algorithm>
#include <span>

#include "base/error.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

Value take_string(Arguments& arguments, std::string_view name) {
  Value value = arguments.take(name);
  arguments.budget().spend_on_bytes(value.as_text().size());
  return value;
}

template <Side kSide>
Value strip_method(const Value& self, Arguments& arguments) {
  return Value(strip(self.as_text(), arguments.take("chars", Value::none()), kSide, arguments.budget()));
}

template <Side kFrom>
Value split_method(const Value& self, Arguments& arguments) {
  const Value separator = arguments.take("sep", Value::none());
  separator.charge(arguments.budget());
  return Value(split(self.as_text(), separator, arguments.take("maxsplit", Value::integer(-1)).as_integer(), kFrom));
}

template <Side kSide>
bool has_affix(std::string_view text, std::string_view affix) {
  return kSide == Side::kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side kSide>
Value has_affix_method(const Value& self, Arguments& arguments) {
  const auto matches = [&](const Value& affix) {
    arguments.budget().spend(1 + affix.as_text().size() / kBytesPerStep);
    return has_affix<kSide>(self.view(), affix.view());
  };
  const Value affix = arguments.take("affix");
  return Value::boolean(affix.is(Kind::kTuple) ? std::ranges::any_of(affix.items(), matches) : matches(affix));
}

template <Side kSide>
Value remove_affix(const Value& self, Arguments& arguments) {
  const Value affix = take_string(arguments, "affix");
  if (!has_affix<kSide>(self.view(), affix.view())) return self;
  const size_t begin = kSide == Side::kLeft ? affix.view().size() : 0;
  return Value(self.as_text().slice(begin, begin + self.view().size() - affix.view().size()));
}

template <Side kFrom>
size_t find_from(const Value& self, const Value& part) {
  return kFrom == Side::kLeft ? find_bytes(self.view(), part.view()) : find_last_bytes(self.view(), part.view());
}

template <Side kFrom, bool kRequired>
Value find_substring(const Value& self, Arguments& arguments) {
  const size_t found = find_from<kFrom>(self, take_string(arguments, "sub"));
  if (found == kNowhere && kRequired) throw InputError("the substring is not found");
  return Value::integer(found == kNowhere ? -1 : static_cast<int64_t>(count_characters(self.view().substr(0, found))));
}

template <Side kFrom>
Value partition(const Value& self, Arguments& arguments) {
  const Value separator = take_string(arguments, "sep");
  Items parts = split(self.as_text(), separator, 1, kFrom);
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, separator);
  } else {
    parts.insert(kFrom == Side::kLeft ? parts.end() : parts.begin(), 2, Value::string(""));
  }
  return Value(std::move(parts), Kind::kTuple);
}

template <Case kCase>
Value case_method(const Value& self, Arguments& arguments) {
  arguments.budget().spend(self.view().size());
  return Value(self.as_text().rewritten(change_case(self.view(), kCase)));
}

Value count_substrings(const Value& self, Arguments& arguments) {
  const Value part = take_string(arguments, "sub");
  if (!part.truth()) return Value::integer(static_cast<int64_t>(count_characters(self.view())) + 1);
  int64_t count = 0;
  for (size_t at = 0; (at = find_bytes(self.view(), part.view(), at)) != kNowhere; at += part.view().size()) ++count;
  return Value::integer(count);
}

Value replace_method(const Value& self, Arguments& arguments) {
  const Value old_part = take_string(arguments, "old");
  const Value new_part = take_string(arguments, "new");
  const int64_t limit = arguments.take("count", Value::integer(-1)).as_integer();
  return Value(replace(self.as_text(), old_part.view(), new_part.as_text(), limit, arguments.budget()));
}

Value join_method(const Value& self, Arguments& arguments) {
  const Value parts = iterate(arguments.take("iterable"), arguments.budget());
  parts.charge(arguments.budget());
  for (const Value& part : parts.items()) {
    if (!part.is(Kind::kString)) part.refuse("strings to join");
  }
  return Value(join(parts.items(), self.as_text(), arguments.budget()));
}

Value format_method(const Value& self, Arguments& arguments) {
  return Value(format_braces(self.as_text(), arguments.take_positional(), arguments.take_named(), arguments.budget()));
}

Value split_lines_method(const Value& self, Arguments& arguments) {
  return Value(split_lines(self.as_text(), arguments.take_flag("keepends")));
}

template <bool (*kHolds)(std::string_view)>
Value predicate(const Value& self, Arguments& /*arguments*/) {
  return Value::boolean(self.truth() && kHolds(self.view()));
}

template <Kind kView>
Value dict_view(const Value& self, Arguments& /*arguments*/) {
  return Value(list_entries(self.entries(), kView), kView);
}

Value dict_get(const Value& self, Arguments& arguments) {
  const Value* found = find_entry(self.entries(), arguments.take("key"), arguments.budget());
  const Value fallback = arguments.take("default", Value::none());
  return found != nullptr ? *found : fallback;
}

Value copy(const Value& self, Arguments& /*arguments*/) { return self; }

Value count_items(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  return Value::integer(
      std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, wanted, arguments.budget()); }));
}

Value index_of_item(const Value& self, Arguments& arguments) {
  const Value wanted = arguments.take("value");
  const auto found =
      std::ranges::find_if(self.items(), [&](const Value& item) { return equal(item, wanted, arguments.budget()); });
  if (found == self.items().end()) throw InputError("the value is not in the list");
  return Value::integer(found - self.items().begin());
}

Value cycle(const Value& self, Arguments& arguments) {
  const Items choices = arguments.take_positional();
  if (choices.empty()) throw InputError("loop.cycle needs values");
  return choices[self.loop().index % choices.size()];
}

constexpr Builtin kStringMethods[] = {
    {"capitalize", case_method<Case::kCapitalized>},
    {"count", count_substrings},
    {"endswith", has_affix_method<Side::kRight>, false},
    {"find", find_substring<Side::kLeft, false>},
    {"format", format_method},
    {"index", find_substring<Side::kLeft, true>},
    {"islower", predicate<is_lower>},
    {"isspace", predicate<is_blank>},
    {"isupper", predicate<is_upper>},
    {"join", join_method},
    {"lower", case_method<Case::kLower>},
    {"lstrip", strip_method<Side::kLeft>},
    {"partition", partition<Side::kLeft>},
    {"removeprefix", remove_affix<Side::kLeft>},
    {"removesuffix", remove_affix<Side::kRight>},
    {"replace", replace_method},
    {"rfind", find_substring<Side::kRight, false>},
    {"rindex", find_substring<Side::kRight, true>},
    {"rpartition", partition<Side::kRight>},
    {"rsplit", split_method<Side::kRight>},
    {"rstrip", strip_method<Side::kRight>},
    {"split", split_method<Side::kLeft>},
    {"splitlines", split_lines_method},
    {"startswith", has_affix_method<Side::kLeft>, false},
    {"strip", strip_method<Side::kBoth>},
    {"title", case_method<Case::kTitle>},
    {"upper", case_method<Case::kUpper>},
};
constexpr Builtin kDictMethods[] = {
    {"copy", copy, false},
    {"get", dict_get, false},
    {"items", dict_view<Kind::kDictItems>},
    {"keys", dict_view<Kind::kDictKeys>},
    {"values", dict_view<Kind::kDictValues>},
};
constexpr Builtin kListMethods[] = {{"copy", copy, false}, {"count", count_items}, {"index", index_of_item}};
constexpr Builtin kLoopMethods[] = {{"cycle", cycle, false}};

// Jinja's sandbox hides these, because they would change the dict. They still shadow keys of the same name in
// `dict.name`.
constexpr std::string_view kHiddenDictMethods[] = {"clear", "pop", "popitem", "setdefault", "update"};

std::span<const Builtin> methods_of(const Value& self) {
  if (self.is(Kind::kDict)) return kDictMethods;
  if (self.is(Kind::kString)) return kStringMethods;
  if (self.is(Kind::kLoop)) return kLoopMethods;
  if (self.is_indexed()) return kListMethods;
  return {};
}

}  // namespace

std::optional<Value> find_method(const Value& self, const Value& name) {
  if (const Builtin* method = find_builtin(methods_of(self), name.view())) return Value(Function{self, method->name});
  if (self.is(Kind::kDict) && std::ranges::count(kHiddenDictMethods, name.view()) > 0) return Value::undefined(name);
  return std::nullopt;
}

Value call_method(const Function& method, Arguments& arguments) {
  if (method.name == kClockName) return call_global(kClockName, arguments, method.self);
  return find_builtin(methods_of(method.self), method.name)->call(method.self, arguments);
}

}  // namespace graft::jinja
