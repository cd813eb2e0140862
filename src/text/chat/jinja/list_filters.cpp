// The filters that work on lists and dicts.
#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

Items items_of(const Value& value, Budget& budget) { return iterate(value, budget).items(); }

// Replaces each item with its value at `attribute`, which is a key, a path such as "function.name" or "0.id", or none
// for the item itself.
Items attribute_of_each(Items items, const Value& attribute, Budget& budget, const Value& fallback = Value::none()) {
  if (attribute.is(Kind::kNone)) return items;
  Items path{attribute};
  if (attribute.is(Kind::kString)) {
    attribute.charge(budget);
    path = split(attribute.as_text(), Value::string("."), -1, Side::kLeft);
    budget.spend_on_items(path.size());
    for (Value& key : path) {
      uint32_t index = 0;
      const auto [end, error] = std::from_chars(key.view().begin(), key.view().end(), index);
      if (error == std::errc() && end == key.view().end()) key = Value::integer(index);
    }
  }
  for (Value& item : items) {
    budget.spend(path.size());
    for (const Value& key : path) {
      item = get_item(item, key, budget);
      if (item.is(Kind::kUndefined) && !fallback.is(Kind::kNone)) item = fallback;
    }
  }
  return items;
}

Items comparable(Items keys, bool case_sensitive, Budget& budget) {
  for (Value& key : keys) {
    if (case_sensitive || !key.is(Kind::kString)) continue;
    budget.spend(key.view().size());
    key = Value::string(change_case(key.view(), Case::kLower));
  }
  return keys;
}

// Returns the keys by which to compare `items`, from the `case_sensitive` and `attribute` arguments that sort, unique,
// min and max share.
Items comparison_keys(const Items& items, Arguments& arguments) {
  const bool case_sensitive = arguments.take_flag("case_sensitive");
  const Value attribute = arguments.take("attribute", Value::none());
  if (attribute.is(Kind::kString) && attribute.view().find(',') != std::string_view::npos) {
    throw InputError("comparing by several attributes is not supported");
  }
  return comparable(attribute_of_each(items, attribute, arguments.budget()), case_sensitive, arguments.budget());
}

Value sorted_by(const Items& items, const Items& keys, bool descending, Budget& budget) {
  Items sorted;
  for (const size_t index : sorted_order(keys, descending, budget)) sorted.push_back(items[index]);
  return Value(std::move(sorted));
}

Value sort(const Value& self, Arguments& arguments) {
  const Items items = items_of(self, arguments.budget());
  const bool descending = arguments.take_flag("reverse");
  Items keys = comparison_keys(items, arguments);
  // Jinja wraps each key in a list, so equal keys needn't be orderable: lists compare by equality first.
  for (Value& key : keys) key = Value(Items{key});
  return sorted_by(items, keys, descending, arguments.budget());
}

Value dictsort(const Value& self, Arguments& arguments) {
  if (!self.is(Kind::kDict)) self.refuse("a dict");
  const bool case_sensitive = arguments.take_flag("case_sensitive");
  const Value by = arguments.take("by", Value::string("key"));
  if (by.as_text().view() != "key" && by.view() != "value") throw InputError("dictsort sorts by 'key' or by 'value'");
  Items keys = list_entries(self.entries(), by.view() == "key" ? Kind::kDictKeys : Kind::kDictValues);
  keys = comparable(std::move(keys), case_sensitive, arguments.budget());
  return sorted_by(list_entries(self.entries(), Kind::kDictItems), keys, arguments.take_flag("reverse"),
                   arguments.budget());
}

Value unique(const Value& self, Arguments& arguments) {
  const Items items = items_of(self, arguments.budget());
  const Items keys = comparison_keys(items, arguments);
  Entries seen;
  for (size_t i = 0; i < items.size(); ++i) {
    if (find_entry(seen, keys[i], arguments.budget()) == nullptr) seen.emplace_back(keys[i], items[i]);
  }
  return Value(list_entries(seen, Kind::kDictValues), Kind::kIterator);
}

template <Comparison kBeats>
Value extreme(const Value& self, Arguments& arguments) {
  const Items items = items_of(self, arguments.budget());
  const Items keys = comparison_keys(items, arguments);
  size_t best = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    if (compare(kBeats, keys[i], keys[best], arguments.budget())) best = i;
  }
  return items.empty() ? Value() : items[best];
}

Value sum(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  const Items terms = attribute_of_each(items_of(self, budget), arguments.take("attribute", Value::none()), budget);
  Value total = arguments.take("start", Value::integer(0));
  for (const Value& term : terms) total = calculate(Operator::kAdd, std::move(total), term, budget);
  return total;
}

Value join_filter(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  const Value separator = to_str(arguments.take("d", {}), budget);
  const Items parts = attribute_of_each(items_of(self, budget), arguments.take("attribute", Value::none()), budget);
  return Value(join(parts, separator.as_text(), budget));
}

// Calls `builtin` on each item, passing it the arguments that the caller hasn't taken.
Items call_on_each(const Builtin& builtin, Items items, Arguments& arguments) {
  const Items positional = arguments.take_positional();
  const Entries named = arguments.take_named();
  for (Value& item : items) {
    arguments.budget().spend(positional.size() + named.size());
    Arguments own(arguments.budget(), positional, named);
    item = builtin.call(item, own);
  }
  return items;
}

Value map(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  Items items = self.truth() ? items_of(self, budget) : Items();
  if (arguments.has_positional()) {
    const Builtin& filter = require_filter(arguments.take("filter").as_text().view());
    if (filter.name == "map") throw InputError("map('map') is not supported");  // It could recurse without bound.
    return Value(call_on_each(filter, std::move(items), arguments), Kind::kIterator);
  }
  const Value attribute = arguments.take("attribute");
  return Value(attribute_of_each(std::move(items), attribute, budget, arguments.take("default", Value::none())),
               Kind::kIterator);
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& self, Arguments& arguments) {
  Budget& budget = arguments.budget();
  const Items items = self.truth() ? items_of(self, budget) : Items();
  Items verdicts = attribute_of_each(items, kByAttribute ? arguments.take("attribute") : Value::none(), budget);
  if (arguments.has_positional()) {
    const Builtin& test = require_test(arguments.take("test").as_text().view());
    verdicts = call_on_each(test, std::move(verdicts), arguments);
  }
  Items kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (verdicts[i].truth() == kKeep) kept.push_back(items[i]);
  }
  return Value(std::move(kept), Kind::kIterator);
}

Value first(const Value& self, Arguments& arguments) {
  if (self.is(Kind::kIterator) && !self.items().empty()) {
    arguments.budget().spend(self.items().size());
    Value item = self.items().front();
    self.unread_items().erase(self.unread_items().begin());
    return item;
  }
  const Value all = iterate(self, arguments.budget());
  return all.items().empty() ? Value() : all.items().front();
}

Value last(const Value& self, Arguments& arguments) {
  if (self.is(Kind::kIterator)) self.refuse("a list, a dict or a string");
  const Value all = iterate(self, arguments.budget());
  return all.items().empty() ? Value() : all.items().back();
}

Value reverse(const Value& self, Arguments& arguments) {
  if (self.is(Kind::kString))
    return get_slice(self, Value::none(), Value::none(), Value::integer(-1), arguments.budget());
  Items items = items_of(self, arguments.budget());
  std::ranges::reverse(items);
  return Value(std::move(items), self.is(Kind::kIterator) ? Kind::kList : Kind::kIterator);
}

Value items_filter(const Value& self, Arguments& /*arguments*/) {
  if (self.is(Kind::kUndefined)) return Value(Items(), Kind::kIterator);
  if (!self.is(Kind::kDict)) self.refuse("a dict");
  return Value(list_entries(self.entries(), Kind::kDictItems), Kind::kIterator);
}

Value list(const Value& self, Arguments& arguments) { return Value(items_of(self, arguments.budget())); }

Value length_filter(const Value& self, Arguments& arguments) {
  return Value::integer(static_cast<int64_t>(length(self, arguments.budget())));
}

constexpr Builtin kListFilters[] = {
    {"count", length_filter, false},
    {"dictsort", dictsort},
    {"first", first, false},
    {"items", items_filter},
    {"join", join_filter},
    {"last", last, false},
    {"length", length_filter, false},
    {"list", list},
    {"map", map},
    {"max", extreme<Comparison::kGreater>},
    {"min", extreme<Comparison::kLess>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

const Builtin* find_list_filter(std::string_view name) { return find_builtin(kListFilters, name); }

}  // namespace graft::jinja
