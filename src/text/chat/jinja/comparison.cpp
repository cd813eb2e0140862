// Equality, ordering, `in` and sorting, with Python's semantics.
#include <algorithm>
#include <compare>
#include <numeric>

#include "base/error.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace graft::jinja {
namespace {

std::partial_ordering order_numbers(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) return left.as_integer() <=> right.as_integer();
  return left.as_real() <=> right.as_real();
}

// Returns the length of the common prefix of two lists.
size_t count_equal(const Items& left, const Items& right, Budget& budget) {
  size_t count = 0;
  while (count < left.size() && count < right.size() && equal(left[count], right[count], budget)) ++count;
  return count;
}

std::partial_ordering order(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.is_number() && right.is_number()) return order_numbers(left, right);
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    left.charge(budget);
    return left.view() <=> right.view();  // UTF-8 bytes sort in the order of their code points.
  }
  if (left.kind() == right.kind() && (left.is(Kind::kList) || left.is(Kind::kTuple))) {
    const size_t same = count_equal(left.items(), right.items(), budget);
    if (same == left.items().size() || same == right.items().size())
      return left.items().size() <=> right.items().size();
    return order(left.items()[same], right.items()[same], budget);
  }
  left.require_defined();
  right.require_defined();
  throw InputError("can't order {} and {}", left.type_name(), right.type_name());
}

bool contains(const Value& container, const Value& item, Budget& budget) {
  if (container.is(Kind::kString)) {
    container.charge(budget);
    return find_bytes(container.view(), item.as_text().view()) != std::string_view::npos;
  }
  if (container.is(Kind::kDict)) return find_entry(container.entries(), item, budget) != nullptr;
  const Value all = iterate(container, budget);
  return std::ranges::any_of(all.items(), [&](const Value& each) { return equal(each, item, budget); });
}

bool equal_dicts(const Entries& left, const Entries& right, Budget& budget) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = find_entry(right, entry.first, budget);
           return other != nullptr && equal(entry.second, *other, budget);
         });
}

}  // namespace

bool equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend(1);
  if (left.is_number() && right.is_number()) return order_numbers(left, right) == std::partial_ordering::equivalent;
  if (left.kind() != right.kind()) return false;
  switch (left.kind()) {
    case Kind::kUndefined:
      return true;
    case Kind::kString:
      if (left.view().size() != right.view().size()) return false;
      budget.spend_on_bytes(left.view().size());
      return left.view() == right.view();
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kRange:
      return left.items().size() == right.items().size() &&
             count_equal(left.items(), right.items(), budget) == left.items().size();
    case Kind::kDictKeys:
    case Kind::kDictItems:
      return left.items().size() == right.items().size() &&
             std::ranges::all_of(left.items(), [&](const Value& item) { return contains(right, item, budget); });
    case Kind::kDict:
      return equal_dicts(left.entries(), right.entries(), budget);
    default:
      return left.is_same_object(right);
  }
}

bool compare(Comparison comparison, const Value& left, const Value& right, Budget& budget) {
  switch (comparison) {
    case Comparison::kEqual:
      return equal(left, right, budget);
    case Comparison::kNotEqual:
      return !equal(left, right, budget);
    case Comparison::kLess:
      return std::is_lt(order(left, right, budget));
    case Comparison::kLessEqual:
      return std::is_lteq(order(left, right, budget));
    case Comparison::kGreater:
      return std::is_gt(order(left, right, budget));
    case Comparison::kGreaterEqual:
      return std::is_gteq(order(left, right, budget));
    case Comparison::kIn:
      return contains(right, left, budget);
    case Comparison::kNotIn:
      return !contains(right, left, budget);
  }
  return false;
}

std::vector<size_t> sorted_order(const Items& keys, bool descending, Budget& budget) {
  std::vector<size_t> indices(keys.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::stable_sort(indices.begin(), indices.end(), [&](size_t left, size_t right) {
    const std::partial_ordering found = order(keys[left], keys[right], budget);
    if (found == std::partial_ordering::unordered) throw InputError("can't sort values that are not numbers (nan)");
    return descending ? std::is_gt(found) : std::is_lt(found);
  });
  return indices;
}

}  // namespace graft::jinja
