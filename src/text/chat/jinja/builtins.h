// Jinja's filters, tests, methods and global functions, and how they are called.
#pragma once

#include <optional>
#include <string_view>

#include "text/chat/jinja/value.h"

namespace graft::jinja {

// The arguments of one call. The callee takes them in the order of its parameters, by position or by name. Any that is
// left over is an error.
class Arguments {
 public:
  explicit Arguments(Budget& budget, Items positional = {}, Entries named = {})
      : budget_(budget), positional_(std::move(positional)), named_(std::move(named)) {}

  std::optional<Value> take_optional(std::string_view name);
  Value take(std::string_view name);
  Value take(std::string_view name, Value fallback) { return take_optional(name).value_or(std::move(fallback)); }
  bool take_flag(std::string_view name) { return take(name, {}).truth(); }
  Items take_positional();
  Entries take_named() { return std::exchange(named_, {}); }
  bool has_positional() const { return taken_ < positional_.size(); }
  void finish(std::string_view callee) const;

  Budget& budget() const { return budget_; }

 private:
  Budget& budget_;
  Items positional_;
  size_t taken_ = 0;
  Entries named_;
};

struct Builtin {
  std::string_view name;
  Value (*function)(const Value& self, Arguments& arguments);
  // Whether the call's cost grows with the sizes of `self` and the result, so that the budget is charged for them.
  bool reads_all = true;

  Value call(const Value& self, Arguments& arguments) const;
};

// The find_ functions return null for an unknown name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_list_filter(std::string_view name);  // The part of find_filter that works on lists and dicts.
const Builtin* find_test(std::string_view name);
// The require_ functions throw an InputError for an unknown name.
const Builtin& require_filter(std::string_view name);
const Builtin& require_test(std::string_view name);

// Returns nothing if Python's type has no such method, and an undefined value if Jinja's sandbox hides it.
std::optional<Value> find_method(const Value& self, const Value& name);
Value call_method(const Function& method, Arguments& arguments);

// Returns an undefined value if there is no such function.
Value find_global(const Value& name);
// For `namespace`, this returns a dict of the attributes, from which the interpreter makes the namespace.
Value call_global(std::string_view name, Arguments& arguments, const Value& self = {});

inline constexpr std::string_view kClockName = "strftime_now";
// Returns a form of that function for which it is always noon on `date`, which is written YYYY-MM-DD.
Value clock_stopped_on(const std::string& date);

template <class Table>
const Builtin* find_builtin(const Table& table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

}  // namespace graft::jinja
