// Python's operators, and its protocols for containers.
#pragma once

#include <vector>

#include "text/chat/jinja/value.h"

namespace graft::jinja {

enum class Operator : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kFloorDivide, kModulo, kPower, kJoin };
enum class Comparison : uint8_t { kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual, kIn, kNotIn };

Value calculate(Operator op, Value left, const Value& right, Budget& budget);
Value negate(const Value& number);
bool compare(Comparison comparison, const Value& left, const Value& right, Budget& budget);
bool equal(const Value& left, const Value& right, Budget& budget);
// Returns the indices of `keys` in sorted order. The sort is stable.
std::vector<size_t> sorted_order(const Items& keys, bool descending, Budget& budget);

// Returns a value whose items() are what a for loop over `value` visits.
Value iterate(const Value& value, Budget& budget);
bool is_iterable(const Value& value);
size_t length(const Value& value, Budget& budget);

// Returns null if `key` is absent.
const Value* find_entry(const Entries& entries, const Value& key, Budget& budget);
void set_entry(Entries& entries, const Value& key, Value value, Budget& budget);
// Lists a dict's keys, values or pairs: `kind` is kDictKeys, kDictValues or kDictItems.
Items list_entries(const Entries& entries, Kind kind);

// object.name tries an attribute and then a key; object[key] tries the other way round.
Value get_attribute(const Value& object, const Value& name, Budget& budget);
Value get_item(const Value& object, const Value& key, Budget& budget);
// An omitted bound is passed as none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace graft::jinja
