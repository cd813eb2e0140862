// Reading the members of a row or a turn. Errors name the field; the loader adds the row's place.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "data/names.h"
#include "data/readers/rows.h"
#include "data/readers/unusable.h"

namespace graft::data {

using Field = Json::object_t::value_type;  // first: the name as the file spells it; second: the value

// The member with this name, in any letter case and with any blanks around it; null if there is none.
// If several match, one that has a value wins, and then the one with the exact spelling.
inline const Field* find_field(const Json& object, std::string_view name) {
  const Field* found = nullptr;
  const Field* rival = nullptr;
  const auto rank = [&](const Field& field) { return field.second.is_null() ? 0 : field.first == name ? 2 : 1; };
  for (const Field& field : object.get_ref<const Json::object_t&>()) {
    if (!same_name(trimmed(field.first), name)) continue;
    if (found == nullptr || rank(field) > rank(*found)) {
      found = &field;
      rival = nullptr;
    } else if (rank(field) == rank(*found) && field.second != found->second) {
      rival = &field;
    }
  }
  if (rival != nullptr) throw InputError("has both {:?} and {:?}; keep one", found->first, rival->first);
  return found;
}

// Returns the first of these members that has a value, or null.
inline const Field* find_value(const Json& object, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    const Field* field = find_field(object, name);
    if (field != nullptr && !field->second.is_null()) return field;
  }
  return nullptr;
}

inline std::string_view describe(const Json& value) {
  if (value.is_null()) return "null";
  if (value.is_string()) return "text";
  if (value.is_array()) return "a list";
  if (value.is_object()) return "an object";
  if (value.is_binary()) return "a value that is neither UTF-8 text nor a number";
  return value.is_boolean() ? "true or false" : "a number";
}

// Numbers and booleans are spelt as JSON spells them.
inline std::string text_of(const Field& field) {
  const auto& [name, value] = field;
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number() || value.is_boolean()) return value.dump();
  if (const std::string cause = unusable_cause(value); !cause.empty()) throw InputError("{:?} {}", name, cause);
  throw InputError("{:?} is {}, but must be text; correct or remove the row", name, describe(value));
}

// Whether the value is null, blank text, or a list or an object without members.
inline bool is_empty(const Json& value) {
  return value.is_string() ? trimmed(value.get_ref<const std::string&>()).empty() : value.empty();
}

// Like is_empty, but it also accepts "[]" and "{}", which is how a table writes an empty list or object.
inline bool has_no_members(const Json& value) { return is_empty(value) || value == "[]" || value == "{}"; }

// Returns the value, parsed if it is a string, since tables often hold nested values as JSON strings.
inline Json unpacked(const Field& field) {
  if (!field.second.is_string()) return field.second;
  return parse_embedded_json(field.second.get_ref<const std::string&>(), fmt::format("{:?}", field.first));
}

// Reads true, false, 0 and 1, also when a table spells them as text.
inline std::optional<bool> truth_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  const std::string_view text = value.is_string() ? trimmed(value.get_ref<const std::string&>()) : "";
  if (value == 1 || is_one_of(text, {"true", "1", "1.0"})) return true;
  if (value == 0 || is_one_of(text, {"false", "0", "0.0"})) return false;
  return std::nullopt;
}

}  // namespace graft::data
