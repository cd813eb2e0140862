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
  kList,  // From here to kIterator, a value holds Items.
  kTuple,
  kRange,
  kDictKeys,
  kDictValues,
  kDictItems,
  kIterator,  // What map, select and the like give: always true, with no length, and used up by reading.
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

// Cheap to copy: what it holds is shared and, but for namespaces, loops and iterators, never changes.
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
  // A string that escapes HTML in whatever is added to it, as the `safe` filter makes.
  static Value markup(Text text);
  // `name` is for error messages.
  static Value undefined(const Value& name);
  // These two refer to what the interpreter owns, so that a cycle can't leak.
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

  // These are for a value of a known kind.
  std::string_view view() const { return object<Text>().view(); }
  const Items& items() const { return object<Items>(); }
  const Entries& entries() const { return object<Entries>(); }
  const Function& function() const { return object<Function>(); }
  const Statement& macro_definition() const { return object<Statement>(); }
  int64_t macro_scope() const { return bits_; }
  Items& unread_items() const { return object<Items>(); }
  Entries& attributes() const { return object<Entries>(); }
  Loop& loop() const { return object<Loop>(); }

  // Adds to a string, in place if nothing else holds it, which keeps a + b + c linear.
  void append(const Text& text, Budget& budget);
  // Pays for making or reading this value, without what its items hold.
  void charge(Budget& budget) const;

 private:
  Value(Kind kind, int64_t bits) : kind_(kind), bits_(bits) {}
  void contain(const Value& part);

  template <class Object>
  Object& object() const {
    return *static_cast<Object*>(object_.get());
  }

  Kind kind_ = Kind::kUndefined;
  uint16_t nesting_ = 0;  // Bounded, so that comparing, printing and destroying can recurse.
  int64_t bits_ = 0;
  std::shared_ptr<void> object_;
};

// A method of `self`, or a global function if that is undefined.
struct Function {
  Value self;
  std::string_view name;
};

// A for loop's progress. As in Jinja, its condition is tested only when an item is needed.
struct Loop {
  Value source;
  std::function<bool(const Value&)> condition;
  size_t tested = 0;
  std::vector<size_t> accepted;
  size_t index = 0;

  const Value* item(size_t position);  // Null past the end.
  size_t length();
};

}  // namespace graft::jinja
