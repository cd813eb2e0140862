// The Python values that a template works with.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/chat/jinja/limits.h"
#include "text/chat/jinja/text.h"

namespace graft::jinja {

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,  // The kinds from here to kIterator hold Items.
  kTuple,
  kRange,
  kDictKeys,
  kDictValues,
  kDictItems,
  // What map, select and the like return. As a Python generator, it is always true, has no length, and is used up by
  // reading.
  kIterator,
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kFunction,
};

class Value;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // In insertion order.
struct Function;
struct Loop;
struct Statement;

// A dynamically typed value. It is cheap to copy, because its contents are shared. Only namespaces, loops and iterators
// are mutable.
class Value {
 public:
  Value() = default;  // Undefined.
  explicit Value(Text text);
  explicit Value(Items items, Kind kind = Kind::kList);
  explicit Value(Entries entries);
  explicit Value(Function function);
  explicit Value(Loop loop);

  static Value none() { return {Kind::kNone, 0}; }
  static Value boolean(bool truth) { return {Kind::kBool, truth ? 1 : 0}; }
  static Value integer(int64_t number) { return {Kind::kInt, number}; }
  static Value real(double number);
  static Value string(std::string_view bytes);
  // Returns a string that escapes HTML in whatever is added to it, as the `safe` filter does.
  static Value markup(Text text);
  // `name` is for error messages.
  static Value undefined(const Value& name);
  // A namespace or macro only points to what the interpreter owns, so that a reference cycle can't leak.
  static Value name_space(Entries& entries);
  static Value macro(const Statement& definition, int64_t scope);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return kind_ == Kind::kBool || kind_ == Kind::kInt; }
  bool is_number() const { return is_integral() || kind_ == Kind::kFloat; }
  bool is_markup() const { return kind_ == Kind::kString && bits_ != 0; }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kIterator; }
  bool is_indexed() const { return kind_ >= Kind::kList && kind_ <= Kind::kRange; }
  bool is_same_object(const Value& other) const;
  bool truth() const;
  std::string_view type_name() const;

  // These throw an InputError for a value of another type.
  int64_t as_integer() const;
  double as_real() const;
  const Text& as_text() const;
  void require_defined() const;
  [[noreturn]] void refuse(std::string_view expected) const;

  // These don't check the kind, which the caller must know.
  std::string_view view() const { return object<Text>().view(); }
  const Items& items() const { return object<Items>(); }
  const Entries& entries() const { return object<Entries>(); }
  const Function& function() const { return object<Function>(); }
  const Statement& macro_definition() const { return object<Statement>(); }
  int64_t macro_scope() const { return bits_; }
  Items& unread_items() const { return object<Items>(); }
  Entries& attributes() const { return object<Entries>(); }
  Loop& loop() const { return object<Loop>(); }

  // Appends to a string, in place if no other value shares it, which keeps a + b + c linear.
  void append(const Text& text, Budget& budget);
  // Charges the budget for making or reading this value, not counting the contents of its items.
  void charge(Budget& budget) const;

 private:
  Value(Kind kind, int64_t bits) : kind_(kind), bits_(bits) {}
  void contain(const Value& part);

  template <class Object>
  Object& object() const {
    return *static_cast<Object*>(object_.get());
  }

  Kind kind_ = Kind::kUndefined;
  uint16_t nesting_ = 0;  // This is bounded, so that comparing, printing and destroying can safely recurse.
  int64_t bits_ = 0;
  std::shared_ptr<void> object_;
};

// A method of `self`, or a global function if that is undefined.
struct Function {
  Value self;
  std::string_view name;
};

// The state of a for loop. As in Jinja, its `if` condition is tested lazily, when an item is needed.
struct Loop {
  Value source;
  std::function<bool(const Value&)> condition;
  size_t tested = 0;
  std::vector<size_t> accepted;
  size_t index = 0;

  const Value* item(size_t position);  // Returns null past the end.
  size_t length();
};

}  // namespace graft::jinja
