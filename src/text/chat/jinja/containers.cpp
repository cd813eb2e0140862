// Iteration, length, indexing, slicing and attributes, with Python's semantics.
#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

// Returns the byte at which character number `index` starts, or the size of the text if it has too few.
size_t byte_position(std::string_view text, int64_t index) {
  size_t position = 0;
  for (; index > 0 && position < text.size(); --index) next_character(text, position);
  return position;
}

Value substring(const Text& text, int64_t first, int64_t count) {
  const size_t begin = byte_position(text.view(), first);
  return Value(text.slice(begin, begin + byte_position(text.view().substr(begin), count)));
}

Items characters(const Text& text) {
  check_item_count(count_characters(text.view()));
  Items items;
  for (size_t position = 0; position < text.size();) {
    const size_t begin = position;
    next_character(text.view(), position);
    items.emplace_back(text.slice(begin, position));
  }
  return items;
}

bool is_hashable(const Value& key) {
  if (key.is(Kind::kTuple)) {
    return std::ranges::none_of(key.items(),
                                [](const Value& item) { return item.is(Kind::kList) || item.is(Kind::kDict); });
  }
  return !key.is(Kind::kList) && !key.is(Kind::kDict) && !key.is(Kind::kDictKeys) && !key.is(Kind::kDictItems);
}

Value loop_attribute(const Value& object, const Value& attribute) {
  Loop& loop = object.loop();
  const std::string_view name = attribute.view();
  const auto index = static_cast<int64_t>(loop.index);
  const auto or_undefined = [&](const Value* item) { return item != nullptr ? *item : Value::undefined(attribute); };
  if (name == "first") return Value::boolean(index == 0);
  if (name == "last") return Value::boolean(loop.item(index + 1) == nullptr);
  if (name == "index0") return Value::integer(index);
  if (name == "index") return Value::integer(index + 1);
  if (name == "length") return Value::integer(static_cast<int64_t>(loop.length()));
  if (name == "revindex") return Value::integer(static_cast<int64_t>(loop.length()) - index);
  if (name == "revindex0") return Value::integer(static_cast<int64_t>(loop.length()) - index - 1);
  if (name == "previtem") return or_undefined(index > 0 ? loop.item(index - 1) : nullptr);
  if (name == "nextitem") return or_undefined(loop.item(index + 1));
  if (name == "depth" || name == "depth0") return Value::integer(name == "depth" ? 1 : 0);
  return Value::undefined(attribute);
}

struct Stride {
  int64_t first;
  int64_t step;
  int64_t count;
};

Stride resolve_slice(int64_t size, const Value& start, const Value& stop, const Value& step_value) {
  const int64_t step = step_value.is(Kind::kNone) ? 1 : std::clamp(step_value.as_integer(), -size - 1, size + 1);
  if (step == 0) throw InputError("a slice's step can't be zero");
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& value, int64_t fallback) {
    if (value.is(Kind::kNone)) return fallback;
    const int64_t index = value.as_integer();
    return std::clamp(index < 0 ? index + size : index, low, high);
  };
  const int64_t first = bound(start, step > 0 ? low : high);
  const int64_t last = bound(stop, step > 0 ? high : low);
  const int64_t distance = step > 0 ? last - first : first - last;
  return {first, step, distance > 0 ? (distance - 1) / std::abs(step) + 1 : 0};
}

}  // namespace

bool is_iterable(const Value& value) {
  return value.has_items() || value.is(Kind::kString) || value.is(Kind::kDict) || value.is(Kind::kUndefined);
}

Value iterate(const Value& value, Budget& budget) {
  if (!is_iterable(value)) value.refuse("a list, a dict or a string");
  if (value.is(Kind::kIterator)) return Value(std::exchange(value.unread_items(), {}));
  if (value.has_items()) return value;
  if (value.is(Kind::kUndefined)) return Value(Items());
  Value list(value.is(Kind::kDict) ? list_entries(value.entries(), Kind::kDictKeys) : characters(value.as_text()));
  list.charge(budget);
  return list;
}

size_t length(const Value& value, Budget& budget) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is(Kind::kDict)) return value.entries().size();
  if (value.has_items() && !value.is(Kind::kIterator)) return value.items().size();
  if (!value.is(Kind::kString)) value.refuse("a value with a length");
  value.charge(budget);
  return count_characters(value.view());
}

const Value* find_entry(const Entries& entries, const Value& key, Budget& budget) {
  key.charge(budget);
  if (!is_hashable(key)) key.refuse("a value that can be a key");
  for (const auto& entry : entries) {
    if (equal(entry.first, key, budget)) return &entry.second;
  }
  return nullptr;
}

void set_entry(Entries& entries, const Value& key, Value value, Budget& budget) {
  if (const Value* found = find_entry(entries, key, budget)) {
    *const_cast<Value*>(found) = std::move(value);
  } else {
    budget.spend_on_items(1);
    entries.emplace_back(key, std::move(value));
  }
}

Items list_entries(const Entries& entries, Kind kind) {
  Items items;
  items.reserve(entries.size());
  for (const auto& [key, value] : entries) {
    if (kind == Kind::kDictItems) {
      items.emplace_back(Items{key, value}, Kind::kTuple);
    } else {
      items.push_back(kind == Kind::kDictKeys ? key : value);
    }
  }
  return items;
}

Value get_attribute(const Value& object, const Value& name, Budget& budget) {
  object.require_defined();
  if (std::optional<Value> method = find_method(object, name)) return *std::move(method);
  if (object.is(Kind::kLoop)) return loop_attribute(object, name);
  if (object.is(Kind::kDict) || object.is(Kind::kNamespace)) {
    if (const Value* found = find_entry(object.entries(), name, budget)) return *found;
  }
  return Value::undefined(name);
}

Value get_item(const Value& object, const Value& key, Budget& budget) {
  object.require_defined();
  key.charge(budget);
  if (object.is(Kind::kDict) && is_hashable(key)) {
    if (const Value* found = find_entry(object.entries(), key, budget)) return *found;
  }
  if (key.is_integral() && (object.is_indexed() || object.is(Kind::kString))) {
    const auto size = static_cast<int64_t>(length(object, budget));
    const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
    if (index < 0 || index >= size) return {};
    return object.is_indexed() ? object.items()[index] : substring(object.as_text(), index, 1);
  }
  return key.is(Kind::kString) ? get_attribute(object, key, budget) : Value();
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  if (!object.is_indexed() && !object.is(Kind::kString)) object.refuse("a list or a string to slice");
  const Stride stride = resolve_slice(static_cast<int64_t>(length(object, budget)), start, stop, step);
  if (object.is(Kind::kString) && stride.step == 1) return substring(object.as_text(), stride.first, stride.count);

  budget.spend_on_items(stride.count);
  const Value all = iterate(object, budget);
  Items items;
  items.reserve(stride.count);
  for (int64_t i = 0; i < stride.count; ++i) items.push_back(all.items()[stride.first + i * stride.step]);
  if (object.is_indexed()) return Value(std::move(items), object.kind());
  Text text;
  for (const Value& character : items) text.append(character.as_text());
  return Value(std::move(text));
}

}  // namespace graft::jinja
